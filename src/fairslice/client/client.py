"""`Client`: everything that the CLI can do, for programs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any, Literal
from urllib.parse import quote

from fairslice.client.services import ServiceClient
from fairslice.client.transport import Fields
from fairslice.model.job_options import DurationValue
from fairslice.model.plan_views import (
    DomainView,
    ForecastView,
    PlanView,
    ScoreView,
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
    RestoreView,
    ShadowView,
    StatementView,
    StrangerView,
    TokenInfo,
    TokenView,
    UsageView,
)

_REPORT_SECONDS = 600
_POLL_SECONDS = 0.5
_BACKUP_SECONDS = 3600


class Client(ServiceClient):
    """A connection to a fairslice server. Threads may share it.

    By default it finds the server and the token as the CLI does.
    """

    # Budgets, grants and usage

    def budgets(self, *, pool: str | None = None) -> list[BudgetView]:
        return self._http.get(list[BudgetView], "/budgets", pool=pool)

    def settings(self) -> dict[str, Any]:
        """The `scheduling` and `statements` settings in force, with durations in seconds."""
        return self._http.get(Fields, "/settings")

    def lab(self, under: str | None = None) -> LabView:
        """The budgets as they are declared, to be changed and given to `apply`."""
        return self._http.get(LabView, "/lab", under=under)

    def apply(
        self,
        budgets: Sequence[BudgetSpec] | None = None,
        *,
        reason: str = "",
        under: str | None = None,
        settings: Mapping[str, Any] | None = None,
        targets: Mapping[str, Any] | None = None,
        version: int | None = None,
        dry_run: bool = False,
    ) -> EditView:
        """Make the budgets below `under` be these, unless they have changed since `version`."""
        return self._http.post(
            EditView,
            "/lab",
            budgets=None if budgets is None else list(map(asdict, budgets)),
            under=under,
            settings=settings and dict(settings),
            targets=None if targets is None else dict(targets),
            version=version,
            reason=reason,
            dry_run=dry_run,
        )

    def targets(self) -> list[DomainView]:
        return self._http.get(list[DomainView], "/targets")

    def grant(
        self,
        budget: str,
        gpu_hours: float,
        before: datetime,
        reason: str,
        *,
        pool: str | None = None,
    ) -> GrantView:
        fields = {"budget": budget, "gpu_hours": gpu_hours, "before": before, "reason": reason}
        return self._http.post(GrantView, "/grants", **fields, pool=pool)

    def preview_grant(
        self, budget: str, gpu_hours: float, before: datetime, *, pool: str | None = None
    ) -> GrantPreview:
        """What `grant` could deliver, and who would lose it."""
        fields = {"budget": budget, "gpu_hours": gpu_hours, "before": before, "reason": "preview"}
        return self._http.post(GrantPreview, "/grants/preview", **fields, pool=pool)

    def grants(
        self, *, state: str | None = None, budget: str | None = None, limit: int | None = None
    ) -> list[GrantView]:
        """Newest first."""
        return self._http.pages(GrantView, "/grants", limit, state=state, budget=budget)

    def revoke_grant(self, grant_id: int, reason: str) -> GrantView:
        return self._http.post(GrantView, f"/grants/{grant_id}/revoke", reason=reason)

    def request_time(
        self,
        gpu_hours: float,
        before: datetime,
        reason: str,
        *,
        budget: str | None = None,
        pool: str | None = None,
    ) -> RequestView:
        fields = {"budget": budget, "gpu_hours": gpu_hours, "before": before, "reason": reason}
        return self._http.post(RequestView, "/requests", **fields, pool=pool)

    def requests(
        self, *, state: str | None = None, budget: str | None = None, limit: int | None = None
    ) -> list[RequestView]:
        """Newest first."""
        return self._http.pages(RequestView, "/requests", limit, state=state, budget=budget)

    def approve(
        self,
        request_id: int,
        *,
        reason: str = "",
        gpu_hours: float | None = None,
        before: datetime | None = None,
    ) -> RequestView:
        fields = {"reason": reason, "gpu_hours": gpu_hours, "before": before}
        return self._http.post(RequestView, f"/requests/{request_id}/approve", **fields)

    def preview_approval(
        self, request_id: int, *, gpu_hours: float | None = None, before: datetime | None = None
    ) -> GrantPreview:
        path = f"/requests/{request_id}/preview"
        return self._http.post(GrantPreview, path, gpu_hours=gpu_hours, before=before)

    def decline(self, request_id: int, reason: str) -> RequestView:
        return self._http.post(RequestView, f"/requests/{request_id}/decline", reason=reason)

    def withdraw(self, request_id: int) -> RequestView:
        return self._http.post(RequestView, f"/requests/{request_id}/withdraw")

    def usage(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        by: Sequence[Literal["budget", "person", "pool"]] = ("budget",),
        period: Literal["day", "week", "month"] | None = None,
        time_zone: str | None = None,
        budget: str | None = None,
        person: str | None = None,
        pool: str | None = None,
    ) -> list[UsageView]:
        """By default over the last window. Periods begin at midnight in `time_zone`, or UTC."""
        when = {"since": since, "until": until, "period": period, "time_zone": time_zone}
        query = {**when, "by": by, "budget": budget, "person": person, "pool": pool}
        return self._http.call(list[UsageView], "GET", "/usage", query, min_timeout=_REPORT_SECONDS)

    def months(self) -> list[MonthView]:
        """Those that have a statement, newest first."""
        return self._http.get(list[MonthView], "/statements")

    def statement(
        self,
        month: str = "this",
        *,
        budget: str | None = None,
        person: str | None = None,
        pool: str | None = None,
    ) -> StatementView:
        """The month is written '2027-03', 'this' or 'last'."""
        path = f"/statements/{quote(month.replace('/', '-'), safe='')}"
        query = {"budget": budget, "person": person, "pool": pool}
        return self._http.call(StatementView, "GET", path, query, min_timeout=_REPORT_SECONDS)

    def opt_in(self, *, budget: str | None = None, wait: bool = True) -> OptInView:
        """What each team would gain if its jobs could resume. The replays can take minutes."""
        while not (found := self._http.get(OptInView, "/opt-in", budget=budget)).ready and wait:
            time.sleep(_POLL_SECONDS)
        return found

    # Services, the plan and forecasts

    def plan(self) -> list[PlanView]:
        return self._http.get(list[PlanView], "/plan")

    def forecast(self, **features: float | str | bool) -> ForecastView:
        """The features are the options of `fairslice forecast training` or `quantization`."""
        return self._http.post(ForecastView, "/forecasts", features=features)

    def forecast_scores(self) -> list[ScoreView]:
        return self._http.call(
            list[ScoreView], "GET", "/forecasts/scores", min_timeout=_REPORT_SECONDS
        )

    # Nodes, people and the server itself

    def channels(self) -> list[ChannelView]:
        """The ways in which you can be told about your jobs, each with what you have chosen."""
        return self._http.get(list[ChannelView], "/me/channels")

    def notify(
        self, channel: str, topics: Sequence[str] | None = None, *, test: bool = False
    ) -> ChannelView:
        """Choose what to hear through a channel: by default all but `start`, with [] nothing."""
        body = {"topics": None if topics is None else list(topics), "test": test}
        path = f"/me/channels/{quote(channel, safe='')}"
        return self._http.call(ChannelView, "PUT", path, body=body)

    def nodes(self) -> list[NodeView]:
        return self._http.get(list[NodeView], "/nodes")

    def drain(
        self, node: str, *, force: bool = False, reason: str = "", at: datetime | None = None
    ) -> NodeView:
        path = f"/nodes/{quote(node, safe='')}/drain"
        return self._http.post(NodeView, path, force=force, reason=reason, at=at)

    def resume(self, node: str) -> NodeView:
        return self._http.post(NodeView, f"/nodes/{quote(node, safe='')}/resume")

    def repairs(self, *, node: str | None = None, limit: int | None = None) -> list[RepairView]:
        """Newest first."""
        return self._http.pages(RepairView, "/repairs", limit, node=node)

    def repair_counts(self) -> RepairCounts:
        return self._http.get(RepairCounts, "/repairs/counts")

    def strangers(self) -> list[StrangerView]:
        """GPU processes that belong to no run."""
        return self._http.get(list[StrangerView], "/strangers")

    def dashboard_link(self) -> str:
        """It signs a browser in as the caller, once, within ten minutes."""
        link = self._http.call(Fields, "POST", "/dashboard-links")
        own = [url.strip() for url in self._http.url.split(",") if url.strip().startswith("http")]
        return f"{(own[0] if len(own) == 1 else link['server']).rstrip('/')}{link['path']}"

    def shadow(self) -> ShadowView:
        """What a server in shadow mode would start and stop this moment."""
        return self._http.get(ShadowView, "/shadow")

    def me(self) -> PersonView:
        return self._http.get(PersonView, "/me")

    def people(self) -> list[PersonView]:
        return self._http.pages(PersonView, "/people", None)

    def set_person(
        self,
        name: str,
        *,
        unix_user: str | None = None,
        admin: bool | None = None,
        oidc_name: str | None = None,
        disabled: bool | None = None,
        reason: str = "",
    ) -> PersonView:
        fields = {
            "unix_user": unix_user,
            "admin": admin,
            "oidc_name": oidc_name,
            "disabled": disabled,
        }
        return self._http.patch(
            PersonView, f"/people/{quote(name, safe='')}", **fields, reason=reason
        )

    def create_token(
        self,
        person: str | None = None,
        *,
        unix_user: str | None = None,
        admin: bool = False,
        expires_in: DurationValue | None = None,
    ) -> TokenView:
        """By default for the caller. `expires_in` may be 'never'."""
        fields = {
            "person": person,
            "unix_user": unix_user,
            "admin": admin,
            "expires_in": expires_in,
        }
        return self._http.post(TokenView, "/tokens", **fields)

    def tokens(self, person: str | None = None) -> list[TokenInfo]:
        return self._http.pages(TokenInfo, "/tokens", None, person=person)

    def revoke_token(self, token_id: str) -> TokenInfo:
        return self._http.post(TokenInfo, f"/tokens/{quote(token_id, safe='')}/revoke")

    def oidc_provider(self) -> dict[str, str]:
        """Its issuer and our client id. This needs no token."""
        return self._http.call(dict[str, str], "GET", "/oidc", root="")

    def oidc_device_step(self, device_code: str | None = None) -> dict[str, Any]:
        """The provider's offer of a code, or with the code its answer so far (RFC 8628)."""
        body = {"device_code": device_code}
        return self._http.call(Fields, "POST", "/oidc/device", body=body, root="")

    def changes(self, *, subject: str | None = None, limit: int | None = 50) -> list[ChangeView]:
        """The change log, newest first."""
        return self._http.pages(ChangeView, "/changes", limit, subject=subject)

    def events(self, *, kind: str | None = None, limit: int | None = 50) -> list[EventView]:
        """Those that concern the caller, newest first."""
        return self._http.pages(EventView, "/events", limit, kind=kind)

    def restore_review(self) -> RestoreView:
        """What `reopen` would do."""
        return self._http.get(RestoreView, "/restore")

    def reopen(
        self, version: str, *, run_again: bool = False, revoke_tokens: bool = False
    ) -> RestoreView:
        """Agree to the review of that version. Raises Conflict if it has changed."""
        fields = {"version": version, "run_again": run_again, "revoke_tokens": revoke_tokens}
        return self._http.post(RestoreView, "/restore/reopen", **fields)

    def back_up(self) -> BackupView:
        return self._http.call(BackupView, "POST", "/backups", min_timeout=_BACKUP_SECONDS)
