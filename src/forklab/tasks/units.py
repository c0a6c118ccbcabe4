"""Reads the unit beside an answer. Units are compared and never converted, which may be what was asked."""

import re

# The ways to understand what was written, the fullest first. Empty for no unit, or for a noun such as pens.
Unit = tuple[str, ...]

PERCENT: Unit = ("%",)
CURRENCIES = {"$": "dollar", "€": "euro", "£": "lb"}
# Each pair makes one amount, as in "2 hours 30 minutes".
COMPOUNDS = {
    *(("year", "month"), ("week", "day"), ("day", "h"), ("h", "min"), ("min", "s"), ("dollar", "cent")),
    *(("ft", "in"), ("lb", "oz"), ("km", "m"), ("m", "cm"), ("kg", "g"), ("l", "ml")),
}

_PREFIXES = {"n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo"}
_METRIC = {
    **{"m": "met(?:er|re)", "g": "gram", "l": "lit(?:er|re)", "s": "sec(?:ond)?", "mol": "mole"},
    **{"n": "newton", "j": "joule", "w": "watt", "v": "volt", "hz": "hertz", "pa": "pascal"},
    **{"cal": "calorie", "ev": "electronvolt", "wh": "watt.hour"},
}
_SPELLINGS = {
    **{symbol: f"{symbol}|{name}s?" for symbol, name in _METRIC.items()},
    **{
        short + symbol: f"{short}{symbol}|{prefix}{name}s?"
        for short, prefix in _PREFIXES.items()
        for symbol, name in _METRIC.items()
    },
    **{"in": r"in(?! (?!per\b)[a-z])|inch(?:es)?", "ft": "ft|foot|feet", "yd": "yds?|yards?"},
    **{"mi": "mi|miles?", "acre": "acres?", "ha": "ha|hectares?"},
    **{"oz": "oz|ounces?", "lb": "lbs?|pounds?", "kg": "kgs?|kilo(?:gram)?s?", "ton": "ton(?:ne)?s?"},
    **{"cup": "cups?", "pt": "pt|pints?", "qt": "qt|quarts?", "gal": "gal|gallons?"},
    **{"min": "mins?|minutes?", "h": "h|hrs?|hours?", "day": "days?", "week": "weeks?"},
    **{"month": "months?", "year": "yrs?|years?"},
    **{"dollar": "dollars?|usd", "cent": "cents?|¢", "euro": "euros?|eur", "pence": "pence"},
    **{"kb": "kb|kilobytes?", "mb": "mb|megabytes?", "gb": "gb|gigabytes?", "tb": "tb|terabytes?"},
    **{"ghz": "ghz|gigahertz", "mi/h": "mph", "km/h": "kph|kmh", "cm^3": "cc", "rad": "rad|radians?"},
    "°c": "(?:° ?|degrees? )c(?:elsius)?|celsius",
    "°f": "(?:° ?|degrees? )f(?:ahrenheit)?|fahrenheit",
    **{"°": "°|deg|degrees?", "kelvin": "kelvins?", "%": "%|per ?cent"},
}
_NAMES = list(_SPELLINGS)
_POWERS = {"sq": "2", "square": "2", "squared": "2", "cu": "3", "cubic": "3", "cubed": "3"}
_FACTOR = re.compile(
    r"[ ~(]*(?:(?P<before>square|sq|cubic|cu)\.? )?"
    rf"(?:{'|'.join(f'(?P<u{at}>{spelling})' for at, spelling in enumerate(_SPELLINGS.values()))})(?![a-z])"
    r"(?: ?\^\{?(?P<power>-?\d)\}?| (?P<after>squared|cubed))?"
)
_DIVIDES = re.compile(r" ?/| (?P<word>per|an?|each)\b")


def read_unit(text: str) -> Unit:
    """The unit with which a text starts. The text is in lower case and has been through `plain_maths`."""
    if not (text.strip(". ") and (first := _FACTOR.match(text))):
        return ()
    name = _name(first)
    if joint := _DIVIDES.match(text, first.end()):
        if second := _FACTOR.match(text, joint.end()):
            # "60 miles a day" also answers a question that asks for miles.
            return (f"{name}/{_name(second)}", name) if joint["word"] else (f"{name}/{_name(second)}",)
    elif (second := _FACTOR.match(text, first.end())) and (second["power"] or "").startswith("-"):
        return (f"{name}/{_name(second).replace('^-1', '').replace('^-', '^')}",)
    return (name, "°") if name in ("°c", "°f") else (name,)


def units_conflict(one: Unit, other: Unit) -> bool:
    """An answer with no unit is taken to be in the unit that was asked for."""
    return bool(one and other) and one[0] not in other and other[0] not in one


def _name(factor: re.Match[str]) -> str:
    name = next(
        _NAMES[int(group[1:])] for group, text in factor.groupdict().items() if text and group[0] == "u"
    )
    power = factor["power"] or _POWERS.get(factor["before"] or factor["after"])
    return f"{name}^{power}" if power else name
