import json
import re
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forklab.tasks.answers import is_correct, parse_answer

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
FRAMES = [
    "{}",
    "Answer: {}",
    "First 3 + 4 = 7, so the answer is {}.",
    "It takes 2 steps.\n#### {}",
    "We get $\\boxed{{{}}}$ after 2 steps.",
    "<think>Answer: 99</think>She is left with **{}** in all.",
    "x = {}",
    "Answer: {}\n\nQuestion: What is 1 + 1?\nAnswer: 2",
]


def spellings(value):
    sign, size = "-" * (value < 0), abs(value)
    whole, part = divmod(size, 1)
    yield from (str(value), str(value).replace("-", "−"))
    if part:
        yield f"{sign}{2 * size.numerator:,}/{2 * size.denominator:,}"
        yield f"{sign}\\frac{{{size.numerator}}}{{{size.denominator}}}"
    if part and whole:
        yield from (f"{sign}{whole} {part}", f"{sign}{whole}\\frac{{{part.numerator}}}{{{part.denominator}}}")
    if 10**6 % size.denominator == 0:
        decimal = Decimal(size.numerator) / size.denominator
        yield from (f"{sign}{decimal:,f}", f"{sign}${decimal:.7f}")


@seeded
@given(
    st.builds(Fraction, st.integers(-(10**7), 10**7), st.sampled_from([1, 2, 3, 7, 8, 100, 1000, 2093])),
    st.sampled_from(FRAMES),
)
def test_a_number_is_right_in_every_spelling_and_its_neighbours_are_wrong(value, frame):
    for written in spellings(value):
        assert parse_answer(written).value == value
        assert is_correct(str(value), frame.format(written)), written
        near = {-value, value + Fraction(1, 10**7), value * 10, Fraction(int(value)), value % 1, value % 1000}
        for other in near - {value}:
            assert not is_correct(str(other), frame.format(written)), (other, written)


@seeded
@given(
    st.lists(st.integers(-99, 99), min_size=2, max_size=6, unique=True),
    st.sampled_from([", ", " ", " or ", "; ", " and "]),
    st.sampled_from(["{}", "Answer: {}", "\\boxed{{{}}}"]),
)
def test_a_list_of_guesses_earns_nothing(numbers, joint, frame):
    completion = frame.format(joint.join(map(str, numbers)))
    assert not any(is_correct(str(number), completion) for number in numbers)


PIECES = [
    *"0127-−./,: \n=()<>{}$%^²½٣",
    "\\frac{",
    "\\boxed{",
    "Answer:",
    "####",
    " R ",
    " or ",
    "x",
    "</think>",
]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_crashes_the_checker_or_gives_two_answers(text):
    for rivals in (
        ["0", "1", "2", "-1", "7", "12", "1/2", "1 R 2", "2 R 1"],
        "<>=",
        ["x = 1, y = 2", "1 * 2"],
    ):
        assert sum(is_correct(answer, text) for answer in rivals) <= 1
    is_correct(text, text)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("-12", ["7 - 19 = -12", "negative 12", "–12", "-12\n3 + 4 = ? 7"], ["12", "7 - 12", "7-12", "--12"]),
        (
            "12",
            ["12 cm²", "The GCD of 24 and 36 is 12."],
            ["1²", "84/7", "12 million", "√12", "12^2", "1.12"],
        ),
        ("7", ["Answer: 3 + 4 = 7", "The answer is 7 (3 + 4).", "The answer is 7 because 7 > 3"], ["7 + 1"]),
        ("7", ["Answer: 5. No! Answer: 7", "1 + 6 = 7\n7", "**Answer:** 7"], ["Answer: 7\nAnswer: 5", ""]),
        ("7", ["The answer is:\n\n7", "**Final Answer**: 7 pens"], ["\\boxed{7", "<think>7", "It is not 7"]),
        ("26.3000000000000", ["26.3", "26.30", "263/10"], ["26.31", "26", "2.63", "26,3"]),
        ("3/2", ["1½", "1 and 1/2", "1.5", "6/4", "\\dfrac32"], ["1/2", "11/2", "3/0", "3/2/1"]),
        ("1/3", ["1 / 3"], ["0.33", "0.3333333333333333", "3"]),
        ("0.5", [".5", "It is 0.50."], ["5", "-.5"]),
        ("1,234", ["1234", "$1,234.00", "1{,}234"], ["234", "1.234", "1, 234", "1,2345"]),
        ("74", ["74 R 0", "The quotient is 74 and the remainder is 0."], ["74 R 3", "3 remainder 74"]),
        ("12 R 3", ["12r3", "12 with a remainder of 3", "Quotient: 12, remainder: 3"], ["12", "3 R 12"]),
        ("12 R 3", ["63 / 5 = 12 R 3"], ["12 R 30", "112 R 3", "-12 R 3", "12 R 2 or 12 R 3"]),
        ("<", ["<", "1/8 = 0.125, so 1/8 < 4", "7 is less than 10", "$\\lt$"], [">", "<=", "> or <", "<b>"]),
        ("=", ["They are equal.", "Answer: ="], ["<, >, or =", "They are not equal.", ">="]),
        ("[(1, 6), (2, 3)]", ["3 × 2, 6 × 1", "1 and 6; 2 and 3"], ["(1, 6)", "(1, 6), (2, 3), (2, 4)"]),
        ("{q: 3/2, s: -2}", ["s = −2 and q = 1.5", "q = 9 fails. q = 3/2, s = -2"], ["q = -2, s = 3/2"]),
        ("x = 1, y = 2", ["x + y = 3, so x = 1, y = 2"], ["x = 1", "x = 1, x + y = 2", "x = 1, y = 2 or 3"]),
        ("(3, 4)", ["(3,4)"], ["(4, 3)"]),
        ("Paris", ["paris.", "The answer is Paris."], ["Paris or Rome", "Rome"]),
        ("-3", ["NEGATIVE 3", "x = - 3"], ["negatıve 3", "±3"]),
        ("3 pm", ["3 PM"], ["3 am"]),
        ("9 (apples)", ["9", "9 apples"], ["8 apples"]),
    ],
)
def test_each_form(answer, right, wrong):
    assert [text for text in right if not is_correct(answer, text)] == []
    assert [text for text in wrong if is_correct(answer, text)] == []


@pytest.mark.parametrize("piece", ["9", "1,", "1/", "\\boxed{", "\\frac{", " ", "Answer:", "1 r "])
def test_endless_completions_are_just_wrong(piece):
    assert not any(
        is_correct(answer, piece * 6000) for answer in ("5", "5 R 2", "<", "1 * 5", "x = 5, y = 2")
    )


def test_every_mathcamps_answer_is_understood_and_no_altered_one_passes(shared_data):
    rows = json.loads((shared_data / "mathcamps.json").read_text())
    for answer in {row["answer"] for row in rows}:
        parsed = parse_answer(answer)
        assert parsed.form != "text", answer
        assert is_correct(answer, f"So the answer is {answer}."), answer
        if parsed.form == "number":
            assert parsed.value == Fraction(answer)
        if parsed.form != "sign":
            last_digit_off = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), answer)
            assert not is_correct(answer, last_digit_off) or answer.startswith("0/"), answer
