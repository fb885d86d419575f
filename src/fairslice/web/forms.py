"""Reading the pages' forms, and answering them with problems that belong to their fields."""

import hmac
import re
from datetime import datetime
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from fastapi import Depends, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from fairslice.model.errors import FairsliceError, Forbidden, InvalidInput, status_of
from fairslice.server.middleware import describe_invalid
from fairslice.web.rendering import instance_of, zone_of


class Problem(NamedTuple):
    field: str | None
    message: str
    seen: str | None = None
    """What somebody else has put in the field meanwhile."""


class BadFields(InvalidInput):
    def __init__(self, *problems: Problem) -> None:
        super().__init__(" ".join(problem.message for problem in problems))
        self.problems = problems


class NeedsConfirmation(FairsliceError):
    """The page asks this question, and sends the form again with `confirmed`."""


def problems_of(error: Exception) -> tuple[Problem, ...]:
    if isinstance(error, BadFields):
        return error.problems
    message = str(error)
    if isinstance(error, RequestValidationError):
        message = describe_invalid(error.errors()[0])
    elif isinstance(error, ValidationError):
        message = describe_invalid({**(first := error.errors()[0]), "loc": ("body", *first["loc"])})
    if named := re.match(r"([a-z_]+): (.)(.*)", message, re.S):
        return (Problem(named[1], named[2].upper() + named[3]),)
    return (Problem(None, message),)


def status_for(error: Exception) -> int:
    if isinstance(error, NeedsConfirmation):
        return 428
    return status_of(error) if isinstance(error, FairsliceError) else 400


async def _form(request: Request) -> dict[str, str]:
    """Only one that came from our own page."""
    site, origin = (request.headers.get(name) for name in ("sec-fetch-site", "origin"))
    if site is None and origin is not None:
        public = urlsplit(instance_of(request).options.public_url).netloc or None
        own = urlsplit(origin).netloc in (request.headers.get("host"), public)
        site = "same-origin" if own else "other"
    try:
        pairs = parse_qsl((await request.body()).decode(), True, max_num_fields=100_000)
    except ValueError:
        raise InvalidInput("The form cannot be read.") from None
    form, key = {name: value.strip() for name, value in pairs}, request.scope.get("csrf_token")
    is_forged = key and not hmac.compare_digest(form.pop("key", "").encode(), key.encode())
    if site not in (None, "same-origin") or is_forged:
        raise Forbidden("That form did not come from this dashboard. Load the page again.")
    return form


Form = Annotated[dict[str, str], Depends(_form)]


def filled(request: Request, form: dict[str, str], *dates: str) -> dict[str, object]:
    """The fields that are not empty. Those named are dates to come, on the viewer's clock."""
    values: dict[str, object] = {k: v for k, v in form.items() if v and k != "confirmed"}
    for name in values.keys() & dates:
        try:
            values[name] = moment = datetime.fromisoformat(form[name]).replace(
                tzinfo=zone_of(request)
            )
        except ValueError:
            raise BadFields(Problem(name, "Choose a date and a time.")) from None
        if moment < datetime.now(moment.tzinfo):
            raise BadFields(Problem(name, "That time has passed."))
    return values


def require_confirmation(form: dict[str, str], question: str) -> None:
    if not form.get("confirmed"):
        raise NeedsConfirmation(question)
