"""An answer is read whole: with its formula, its unit, its notation and the sides of its sign."""

import itertools
import random
from decimal import Decimal

import pytest

from forklab.tasks.answers import given_answer, is_correct
from forklab.tasks.catalog import reward
from forklab.tasks.problems import Problem

FRAMES = [
    "@",
    "Answer: @",
    "So we are left with @.",
    r"\boxed{@}",
    "The answer is $@$.",
    "<answer>@</answer>",
]


@pytest.mark.parametrize("frame", FRAMES[:3])
def test_a_number_inside_a_bare_formula_is_not_the_answer(frame):
    formulas = "4y^2+1 y^2+4 y^2-4 4n 4pi 4i 4xy 4m+1 n+4 n-4 4/n 4(n+1) sin(4) 4*sqrt(n) n>4 n^{4} 4e2"
    formulas = [*formulas.split(), "4 + n", "n - 4", "log 4", "4 and a half", "more than 4", "2 times 4"]
    assert [each for each in formulas if is_correct("4", frame.replace("@", each))] == []
    plain = [
        "4",
        "4m",
        "4kg",
        "4N",
        "4th",
        "4/h",
        "4 x-rays",
        "4 - a square",
        "<<2*2=4>>4",
        "four",
        "four pens",
    ]
    assert [each for each in plain if not is_correct("4", frame.replace("@", each))] == []


UNITS = [
    ["cm", "centimetres", r"\text{ cm}", r"\mathrm{~cm}"],
    ["km", "kilometers", r"\,\text{km}"],
    ["cm^2", "square centimeters", "cm²", r"\text{ cm}^{2}"],
    ["km/h", "kph"],
    ["mph", "mi/h"],
    ["kg", "kilograms"],
    ["minutes", "min"],
    ["hours", "hrs"],
    ["°C", "degrees Celsius"],
    ["°F"],
    ["%", "percent"],
]


@pytest.mark.parametrize("frame", FRAMES[:4])
def test_two_amounts_agree_if_their_units_are_spellings_of_one_unit(frame):
    spelled = [(kind, f"6 {unit}") for kind, units in enumerate(UNITS) for unit in units]
    for (kind, gold), (other, reply) in itertools.product(spelled, repeat=2):
        assert is_correct(gold, frame.replace("@", reply)) == (kind == other), (gold, reply)
    for _, amount in spelled:
        assert is_correct(amount, frame.replace("@", "6")) and is_correct("6", frame.replace("@", amount))


@pytest.mark.parametrize("frame", FRAMES)
def test_scientific_notation_is_compared_as_numbers(frame):
    rng = random.Random(0)
    for _ in range(15):
        mantissa, power = rng.randint(-999, 999) / 100 or 1.0, rng.randint(-30, 30)
        raised = str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
        spellings = [f"{mantissa}e{power}", f"{mantissa}E{power:+03}", f"{mantissa} × 10{raised}"]
        spellings += [rf"{mantissa} \times 10^{{{power}}}", f"{Decimal(spellings[0]):f}"]
        for gold, reply in itertools.product(spellings, repeat=2):
            assert is_correct(gold, frame.replace("@", reply)), (gold, reply)
            for wrong in (f"{mantissa}e{power + 1}", f"{mantissa}1e{power}"):
                assert not is_correct(wrong, frame.replace("@", reply)), (wrong, reply)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("0.25", ["25%", r"\boxed{25\%}", "25 percent", "one quarter"], ["0.25%", r"\boxed{0.25\%}"]),
        ("25", ["25%"], ["0.25"]),
        ("25%", ["25", "0.25"], ["0.25%"]),
        ("$6", ["6 dollars", "$6$", r"\boxed{\$6}"], ["6 cents", "€6"]),
        ("6 cm", ["Answer: 6 (cm)", "Answer: 6 (in total)"], ["Answer: 6 (km)", "Answer: 6 (cm^2)"]),
        ("6 cents", ["6¢"], ["$6"]),
        ("6 miles", ["6 miles a day", "6 in total", r"$\boxed{6}$ miles"], [r"$\boxed{6}$ km", "6 in."]),
        ("6 m/s", ["6 meters per second", "6 m s^-1"], ["6 m/s^2", "6 m"]),
        ("2 hours", ["2h"], ["Answer: 2 hours and 30 minutes"]),
        (r"2\sqrt3 \text{ cm}", [r"\boxed{\sqrt{12}}"], [r"\boxed{2\sqrt3\text{ km}}", r"$2\sqrt3$ km"]),
        ("1e-9", [r"\boxed{10^{-9}}", r"1 \times 10^{-9}"], ["2e-9", "0", "1e - 9"]),
        ("10^{-9}", [r"\boxed{1e-9}"], [r"\boxed{1e-8}"]),
        ("3000000", ["3 million", "three million"], ["3"]),
        ("2345", ["two thousand three hundred and forty-five"], ["two thousand"]),
        ("-14", ["minus fourteen"], ["fourteen"]),
        (
            "1",
            ["Answer: one", "She has one pen."],
            ["Which one?", "It is one of these", "one or two", "It isn't 1"],
        ),
        ("x = 1, y = 2", [], ["x = 1, y = 2x"]),
        ("<", ["9 - 8 < 2", "70 cm < 1 m", "half of 10 < 7"], ["9 < 2", "9 is less than 2."]),
    ],
)
def test_each_form(answer, right, wrong):
    assert [text for text in right if not is_correct(answer, text)] == []
    assert [text for text in wrong if is_correct(answer, text)] == []


def test_amounts_in_other_units_are_other_answers():
    assert len({given_answer("6 cm", reply) for reply in ("6 cm", "6", "6 km", "6 kilometers", "6 m")}) == 3


@pytest.mark.parametrize(("a", "b"), [("2", "9"), ("-3", "-8"), ("1/2", "0.4")])
def test_a_comparison_is_right_exactly_if_it_is_true(a, b):
    problem = Problem("1", f"Compare {a} with {b}.", "<" if eval(f"{a} < {b}") else ">")
    for statement in (f"{x} {sign} {y}" for x, y in ((a, b), (b, a)) for sign in "<>"):
        assert reward(problem, f"Answer: {statement}") == eval(statement), statement
    # Here the question compares its numbers in the other order.
    assert reward(Problem("1", "Tom has 9 and Ann 2. Compare hers with his.", "<"), "2 < 9") == 1
