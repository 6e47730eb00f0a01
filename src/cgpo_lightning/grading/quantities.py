"""Numbers with their units, times and ratios, which are compared exactly and without algebra."""

import re
from dataclasses import dataclass
from fractions import Fraction

from cgpo_lightning.grading.spelling import without_text_commands

SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:[,\x20]\d{3}){1,9}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
_QUANTITY = re.compile(
    rf"""(?P<sign>[-+]?)\s?(?:(?P<dollar>\\?\$)|[€£¥₹])?\s?(?P<inner_sign>-?)
    (?: (?:(?P<whole>\d{{1,30}})(?:\s(?:and\s)?|(?=\\)))?
        (?: (?P<over>\d{{1,30}})\s?/\s?(?P<under>\d{{1,30}})
          | \\frac\{{(?P<top>\d{{1,30}})\}}\{{(?P<bottom>\d{{1,30}})\}} )
      | (?P<decimal>{DECIMAL})
        (?: [eE](?P<exponent>[-+]?\d{{1,3}}) | \s?\\(?:times|cdot)\s?10\^\{{?(?P<power>[-+]?\d{{1,3}})\}}? )? )
    (?P<scale>(?:\s?(?:{"|".join(SCALES)})\b){{0,2}})
    (?P<unit>.*)""",
    re.VERBOSE,
)
_UNIT = re.compile(
    r"""\s?\\?% | \s?\^\{?\\circ\}?\s?[CF]? | \s?[$€£¥₹]
    | \s?\(?(?:[^\W\d_]{2,}|(?<=\s)[mgsLhNJWVK]\b)(?:\s?\^\{?[23]\}?)?
      (?:[ /-]\s?[^\W\d_]+(?:\s?\^\{?[23]\}?)?){0,3}\.?\)?""",
    re.VERBOSE,
)
_NO_UNIT = re.compile(
    r"\b(?:pi|squared|cubed|factorial|roots?|plus|minus|times \w+|or|and|not|half|(?:third|quarter|fifth|tenth)s)\b",
    re.I,
)
_MEASURES = """mm|millimet.* cm|centimet.* m|met(?:er|re)s? km|kilomet.* in|inch.* ft|f(?:oo|ee)t mi|miles?
    mg|milligram.* g|grams? kg|kilogram.* lbs?|pounds? ml|millilit.* l|lit(?:er|re)s? s|secs?|seconds? mins?|minutes?
    h|hrs?|hours? days? weeks? months? years? cents? dollars?|usd j|joules? kj|kilojoules?
    yd|yards? celsius fahrenheit bce? ad|ce""".split()  # noqa: SIM905
_UNIT_SPELLINGS = {
    r"(?:\^\{?\\circ\}?|degrees?) ?c(?:elsius)?$": "celsius",
    r"(?:\^\{?\\circ\}?|degrees?) ?f(?:ahrenheit)?$": "fahrenheit",
    r" ?\^\{?(\d)\}?": r"^\1",
    r"(?:square|sq) (\w+)": r"\1^2",
    r"cubic (\w+)": r"\1^3",
    r"^mph": "mi/h",
    r"^km?ph": "km/h",
    r" per ": "/",
}.items()
_COLONS = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?(?:\s?:\s?\d{1,9}(?:\.\d{1,9})?)+|\d\d?(?=\s?[ap]\.?m))\s?(?:([ap])\.?\s?m\.?)?", re.I
)


@dataclass(frozen=True, slots=True)
class Quantity:
    value: Fraction
    unit: str = ""

    def equals(self, other: Quantity) -> bool:
        """A unit may be left out, and a percentage may be written with or without its sign, or as a share."""
        if any(own != others for own, others in zip(self.measures, other.measures, strict=False)):
            return False
        shares = [side.value / (100 if side.unit in ("%", "percent") else 1) for side in (self, other)]
        return _close(self.value, other.value) or _close(*shares)

    @property
    def measures(self) -> list[tuple[str, str]]:
        """The unit and its power, then those of what it is divided by. It ends at the first that is not known."""
        unit, found = self.unit, []
        for pattern, replacement in _UNIT_SPELLINGS:
            unit = re.sub(pattern, replacement, unit)
        for part in unit.split("/") if unit else ():
            name, _, power = part.strip().partition(" ")[0].partition("^")
            if not (known := next((names for names in _MEASURES if re.fullmatch(names, name)), None)):
                break
            found.append((known, power))
        return found


def read_quantity(text: str) -> Quantity | None:
    """None unless the whole text is one number, perhaps with a unit."""
    found = _QUANTITY.fullmatch(without_text_commands(text)) if len(text) < 200 else None
    if not found or (found["unit"] and (not _UNIT.fullmatch(found["unit"]) or _NO_UNIT.search(found["unit"]))):
        return None
    unit = found["unit"].strip(" \\().").casefold()
    attached = found["unit"][:1].isascii() and found["unit"][:1].isalpha()
    if attached and not any(re.fullmatch(names, re.sub(r"\^.*", "", unit)) for names in [*_MEASURES, "st|nd|rd|th"]):
        return None  # such as 2ab, whose letters are variables
    if found["decimal"]:
        power = int(found["exponent"] or found["power"] or 0)
        value = Fraction(re.sub("[, ]", "", found["decimal"])) * Fraction(10) ** power
    elif under := int(found["under"] or found["bottom"]):
        value = int(found["whole"] or 0) + Fraction(int(found["over"] or found["top"]), under)
    else:
        return None
    for word in found["scale"].split():
        value *= SCALES[word]
    sign = -1 if "-" in (found["sign"], found["inner_sign"]) else 1
    return Quantity(sign * value, unit or "dollars" * bool(found["dollar"]))


def is_time_or_ratio(text: str) -> bool:
    return bool(_COLONS.fullmatch(without_text_commands(text)))


def same_time_or_ratio(gold: str, given: str) -> bool:
    """Read as divisions, 4:30 would equal 2:15. The ratio 2:3 is 2/3, and a time may leave out its am or pm."""
    (first, half), (second, other_half) = _parts(gold), _parts(given)
    if half is None and other_half is None:
        ratios = [[part / sum(parts) for part in parts] for parts in (first, second) if sum(parts)]
        return len(ratios) == 2 and ratios[0] == ratios[1]
    if half is None or other_half is None:
        return False
    hours = [p[0] % 12 + 12 * (h == "p") if h else p[0] for p, h in ((first, half), (second, other_half))]
    same_hour = hours[0] == hours[1] or (first[0] == second[0] and not (half and other_half))
    return same_hour and [*first[1:], 0, 0][:2] == [*second[1:], 0, 0][:2]


def _parts(text: str) -> tuple[list[Fraction], str | None]:
    """Its numbers and, if it is a time, its half of the day: "a", "p" or ""."""
    if not (colons := _COLONS.fullmatch(without_text_commands(text))):
        return ([number.value, Fraction(1)] if (number := read_quantity(text)) else []), None
    is_time = colons[2] or re.fullmatch(r"(?:[01]?\d|2[0-4])(?::[0-5]\d){1,2}", colons[1])
    return [Fraction(part.strip()) for part in colons[1].split(":")], (colons[2] or "").lower() if is_time else None


def _close(a: Fraction, b: Fraction) -> bool:
    """To six decimal places, as 0.333333 is to a third, and to four significant digits where both are tiny."""
    return abs(a - b) <= min(Fraction(1, 2_000_000), max(abs(a), abs(b)) / 10_000)
