"""The Python client: `Client`, the views that it returns and the errors that it raises."""

from importlib import import_module
from typing import TYPE_CHECKING

from fairslice.model.errors import (
    Conflict,
    FairsliceError,
    Forbidden,
    InvalidInput,
    NotFound,
    ServerFault,
    Unauthenticated,
    Unavailable,
)

if TYPE_CHECKING:
    from fairslice.client.client import Client
    from fairslice.model.job_views import (
        AheadView,
        ArrayView,
        CancellationView,
        EstimateView,
        JobView,
        PreviewView,
        RequeueView,
        RunView,
        SnapshotView,
        StandingView,
        TaskView,
    )
    from fairslice.model.plan_views import (
        DomainView,
        ForecastView,
        PlanView,
        ReplicaView,
        ScoreView,
        ServiceView,
        SlotView,
        SurgeView,
        TrafficView,
        VersionView,
    )
    from fairslice.model.views import (
        BackupView,
        BudgetSpec,
        BudgetView,
        ChangeView,
        ChannelView,
        EditView,
        EventView,
        GrantPreview,
        GrantView,
        LabView,
        MonthView,
        NodeView,
        OptInView,
        PersonView,
        RepairCounts,
        RepairView,
        RequestView,
        RestoredJob,
        RestoreView,
        ShadowStep,
        ShadowView,
        StatementLine,
        StatementView,
        StrangerView,
        TeamOptIn,
        TokenInfo,
        TokenView,
        UsageView,
    )

__all__ = [
    "AheadView",
    "ArrayView",
    "BackupView",
    "BudgetSpec",
    "BudgetView",
    "CancellationView",
    "ChangeView",
    "ChannelView",
    "Client",
    "Conflict",
    "DomainView",
    "EditView",
    "EstimateView",
    "EventView",
    "FairsliceError",
    "Forbidden",
    "ForecastView",
    "GrantPreview",
    "GrantView",
    "InvalidInput",
    "JobView",
    "LabView",
    "MonthView",
    "NodeView",
    "NotFound",
    "OptInView",
    "PersonView",
    "PlanView",
    "PreviewView",
    "RepairCounts",
    "RepairView",
    "ReplicaView",
    "RequestView",
    "RequeueView",
    "RestoreView",
    "RestoredJob",
    "RunView",
    "ScoreView",
    "ServerFault",
    "ServiceView",
    "ShadowStep",
    "ShadowView",
    "SlotView",
    "SnapshotView",
    "StandingView",
    "StatementLine",
    "StatementView",
    "StrangerView",
    "SurgeView",
    "TaskView",
    "TeamOptIn",
    "TokenInfo",
    "TokenView",
    "TrafficView",
    "Unauthenticated",
    "Unavailable",
    "UsageView",
    "VersionView",
]

_LAZY_MODULES = ("client.client", "model.job_views", "model.plan_views", "model.views")


def __getattr__(name: str) -> object:
    """The views are slow to define, so they are imported when they are first asked for."""
    for module in _LAZY_MODULES if name in __all__ else ():
        if found := getattr(import_module(f"fairslice.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
