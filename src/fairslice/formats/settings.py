"""The `scheduling` and `statements` settings as people write them, in a lab file or in an edit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

from fairslice.formats.dates import parse_zone
from fairslice.formats.values import (
    parse_count,
    parse_duration_value,
    parse_flag,
    parse_name,
    parse_number,
    parse_percent,
    parse_positive_duration_value,
    plain_number,
)
from fairslice.formats.yaml_document import Value
from fairslice.model.errors import InvalidInput, suggest
from fairslice.model.settings import (
    DURATION_SETTINGS,
    SCHEDULING_SETTINGS,
    STATEMENT_SETTINGS,
    Settings,
)
from fairslice.model.units import (
    SECOND,
    Millis,
    exact_duration,
    format_duration,
    parse_memory,
)

_BY_POOL = ("express_reserve", "pool_weights", "gpu_memory", "prices")
_MAX_PRICE = 1_000_000
_MAX_CURRENCY_LENGTH = 16


def _duration_or_none(text: str) -> Millis | None:
    return (
        None
        if text.lower() in ("none", "null", "~", "off", "0")
        else parse_positive_duration_value(text)
    )


def _plan_step(text: str) -> Millis:
    if (length := parse_duration_value(text)) < SECOND:
        raise InvalidInput("it must be at least a second. 30m to 1h is usual.")
    return length


def _pool_weight(text: str) -> float:
    if not 0.01 <= (weight := parse_number(text)) <= 100:
        raise InvalidInput("it must be from 0.01 to 100. A pool that has none counts as 1.")
    return weight


def _penalty(text: str) -> float:
    if not 0 <= (penalty := parse_number(text)) <= 1000:
        raise InvalidInput("it must be from 0 to 1000. 5 to 10 is usual.")
    return penalty


def _price(text: str) -> str:
    """With two decimals at least, so that 2.5 and 2.50 are the same setting."""
    if not text:
        raise InvalidInput("it has no price. Inside braces, write 2.50 and not 2,50.")
    try:
        price = Decimal(plain_number(text))
        if 0 <= price <= _MAX_PRICE and price == round(price, 6):
            return f"{price:z.6f}"[:-4] + f"{price:.6f}"[-4:].rstrip("0")
    except InvalidOperation:
        raise InvalidInput(
            f"'{text}' is not a price. Write the number alone, such as 2.50, and name the "
            "currency under 'currency'."
        ) from None
    raise InvalidInput(f"a price is from 0 to {_MAX_PRICE:,}, with at most six decimals.")


def _currency(text: str) -> str:
    if len(text) > _MAX_CURRENCY_LENGTH:
        raise InvalidInput("write a short name, such as EUR, $ or credits.")
    return "" if text.lower() in ("", "none") else parse_name(text)


_SETTING_PARSERS: dict[str, Callable[[str], Any]] = {
    "window": parse_positive_duration_value,
    "half_life": _duration_or_none,
    "lookahead": parse_duration_value,
    "slice": parse_duration_value,
    "default_min_runtime": parse_duration_value,
    "max_min_runtime": parse_duration_value,
    "max_runtime": parse_positive_duration_value,
    "default_resumable": parse_flag,
    "grace": parse_duration_value,
    "max_grace": parse_duration_value,
    "express_max_gpus": parse_count,
    "express_max_min_runtime": parse_duration_value,
    "express_gpus_per_person": parse_count,
    "express_window": parse_positive_duration_value,
    "express_share": parse_percent,
    "express_reserve": parse_count,
    "pool_weights": _pool_weight,
    "gpu_memory": parse_memory,
    "idle_after": _duration_or_none,
    "idle_limit": _duration_or_none,
    "start_deadline": parse_positive_duration_value,
    "stop_deadline": parse_positive_duration_value,
    "silence_limit": parse_positive_duration_value,
    "plan_step": _plan_step,
    "plan_horizon": parse_positive_duration_value,
    "max_block_runtime": parse_positive_duration_value,
    "shortfall_penalty": _penalty,
    "time_zone": lambda text: parse_zone(text).key,
    "currency": _currency,
    "prices": _price,
}


def _read(fields: Mapping[str, Value]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in fields.items():
        if key in _BY_POOL:
            parse = _SETTING_PARSERS[key]
            values[key] = {pool: each.parsed(parse) for pool, each in value.entries().items()}
        else:
            values[key] = value.parsed(_SETTING_PARSERS[key])
    return values


def read_statement_settings(section: Value, settings: Settings) -> Settings:
    fields = section.fields(STATEMENT_SETTINGS)
    return replace(settings, **_read({k: each for k, each in fields.items() if not each.is_empty}))


def read_settings(section: Value) -> Settings:
    values = _read(fields := section.fields(SCHEDULING_SETTINGS))
    try:
        return _consistent(Settings(), values)
    except InvalidInput as error:
        raise fields["default_min_runtime"].error(str(error)) from None


def changed_settings(settings: Settings, changes: Mapping[str, object]) -> Settings:
    values: dict[str, Any] = {}
    for key, value in changes.items():
        if key not in _SETTING_PARSERS:
            raise InvalidInput(f"There is no setting '{key}'. {suggest(key, _SETTING_PARSERS)}")
        try:
            if key not in _BY_POOL:
                values[key] = _SETTING_PARSERS[key](str(value))
            elif isinstance(value, dict):
                values[key] = {
                    parse_name(p): _SETTING_PARSERS[key](str(n)) for p, n in value.items()
                }
            else:
                raise InvalidInput("give a number for each pool.")
        except InvalidInput as error:
            raise InvalidInput(f"{key}: {error}") from None
    try:
        return _consistent(settings, values)
    except InvalidInput as error:
        raise InvalidInput(f"default_min_runtime: {error}") from None


def _consistent(base: Settings, values: dict[str, Any]) -> Settings:
    settings = replace(base, **values)
    if "max_runtime" not in values and values.get("max_min_runtime", 0) > base.max_runtime:
        settings = replace(settings, max_runtime=settings.max_min_runtime)
    if settings.default_min_runtime <= settings.max_min_runtime:
        return settings
    if "default_min_runtime" in values:
        limit = format_duration(settings.max_min_runtime)
        raise InvalidInput(f"it is above max_min_runtime ({limit}).")
    return replace(settings, default_min_runtime=settings.max_min_runtime)


_ALWAYS_SHOWN = ("window", "max_min_runtime", "max_runtime", "grace")


def settings_sections(settings: Settings) -> dict[str, dict[str, Any]]:
    sections = {
        "scheduling": _section(settings, SCHEDULING_SETTINGS),
        "statements": _section(settings, STATEMENT_SETTINGS),
    }
    return {name: section for name, section in sections.items() if section}


def _section(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    section = {}
    for name in names:
        value = getattr(settings, name)
        if name in _ALWAYS_SHOWN or value != getattr(Settings(), name):
            section[name] = duration_text(value) if name in DURATION_SETTINGS else value
    return section


def duration_text(length: Millis | None) -> str:
    return "none" if length is None else exact_duration(length)
