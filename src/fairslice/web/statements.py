"""The statements' pages: a month of one budget or of all, its CSV, and what opting in gives."""

from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from fairslice.reports import opt_in as opt_in_reports
from fairslice.reports import statements as reports
from fairslice.server.budgets.opt_in import get_opt_in
from fairslice.server.budgets.statements import get_statement, list_months
from fairslice.server.context import Filter, Server
from fairslice.server.validation import Label
from fairslice.web.rendering import HEADERS, render

router = APIRouter(prefix="/statements")


@router.get("")
def statement(
    request: Request, server: Server, month: Label = "this", budget: Filter = None
) -> Response:
    found = get_statement(month, server, budget)
    return render(
        request, "statement.html", statement=found, months=list_months(server), words=reports
    )


@router.get("/csv")
def download(server: Server, month: Label = "this", budget: Filter = None) -> Response:
    found = get_statement(month, server, budget)
    name = "-".join(filter(None, ("statement", found.month, found.total.budget))).replace("/", "-")
    attachment = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}.csv"}
    # Without the byte order mark, Excel does not take the names for UTF-8.
    content = reports.statement_csv(found).encode("utf-8-sig")
    return Response(content, headers=HEADERS | attachment, media_type="text/csv")


@router.get("/opt-in")
def opt_in(request: Request, server: Server, budget: Filter = None) -> Response:
    view = get_opt_in(server, budget)
    return render(request, "opt_in.html", view=view, budget=budget, words=opt_in_reports)
