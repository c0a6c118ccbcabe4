import json
import re
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forklab.tasks.answers import given_answer, is_correct, parse_answer
from forklab.tasks.final_answer import moves_on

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
    "\\sqrt",
    "**",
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
        ("8 cubic yards", ["8", r"\boxed{8\text{ yd}^3}"], ["3"]),
        ("8 million people", ["8 million people"], ["8"]),
        (r"30^{\circ}", ["30 degrees", r"\boxed{30^\circ}"], ["31°"]),
        ("7200", [r"\boxed{7\,200}", r"$7,\! 200$", r"\boxed{7.2 \times 10^3}"], [r"\boxed{7, 200}"]),
        ("32", [r"\boxed{2^5 = 32}", r"\boxed{\sqrt{1024}}"], [r"\boxed{2^5}", r"\boxed{30 + 2}"]),
        ("x = 1, y = 2", [r"\boxed{x = 1} and \boxed{y = 2}"], [r"x = 1, y = 2\sqrt{3}", r"\boxed{(2, 1)}"]),
        ("B", [r"\boxed{\text{(B)}}", "The answer is B. Done."], [r"\boxed{D}"]),
        ("correct", ["Step 1 holds, so the answer is correct."], ["The answer is incorrect."]),
        ("stop", ["Stop"], [r"\boxed{pots}"]),
        ("2021-03-04", ["2021-03-04"], ["2021-04-03", "2014"]),
        ("2, 5, 9", [r"\boxed{2,5,9}"], [r"\boxed{9, 2, 5}"]),
        (r"\{2, 5, 9\}", [r"\boxed{9, 2, 5}", r"\boxed{5}, \boxed{2} and \boxed{9}"], [r"\boxed{2, 5}"]),
        ("x = 1, x = 4", ["x = 4 or x = 1"], ["x = 4"]),
        ("(1, 2), (3, 5)", ["(3, 5), (1, 2)"], ["(2, 1), (5, 3)"]),
        (r"3\sqrt{5}", [r"\boxed{\sqrt{45}}", "3√5", "Answer: 3*sqrt(5)"], ["3", "6.7", r"5\sqrt3"]),
        (r"3\sqrt{5}", [r"Answer: The side $a$ is $3\sqrt5$, as $a^2 = 45$."], [r"$1$ or $3\sqrt5$"]),
        (r"3\sqrt{5}", [r"\boxed{3\sqrt5 \text{ cm}}"], [r"It is not $3\sqrt5$", r"$3\sqrt5$ gives 8"]),
        ("(y - 1)(y + 1)", ["The answer is y^2 - 1. Done."], ["y^2 + 1", "x^2 - 1"]),
        ("4t", ["t + 3t"], ["4", "4s"]),
        ("2^{-80}", ["4^{-40}"], ["2^{-81}", "0"]),
        ("[0, 2)", [r"$\left[0, 2\right)$"], ["[0, 2]", "(0, 2)"]),
        (r"Halving gives $\boxed{\frac{\pi}{4}}$.", ["pi/4"], ["4"]),
    ],
)
def test_each_form(answer, right, wrong):
    assert [text for text in right if not is_correct(answer, text)] == []
    assert [text for text in wrong if is_correct(answer, text)] == []


@pytest.mark.parametrize(
    "frame", [r"\boxed{@}", "The answer is $@$.", r"So we get \(@\).", "<answer>@</answer>"]
)
def test_a_number_inside_a_formula_is_not_the_answer(frame):
    formulas = r"5-\sqrt{2} 5y^2+1 5i \pm5 \ln5 5! e^5 x>5 \frac{5}{n} (5,6) 5\quad6 6\qquad5 5.\overline{5}"
    assert is_correct("5", frame.replace("@", "5"))
    assert [each for each in formulas.split() if is_correct("5", frame.replace("@", each))] == []


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{18}. My answer is based on 2 sums.",
        r"\boxed{2}. No, the answer is 18.",
        r"x = \boxed{2} and so the total is \boxed{18}",
        "Answer: 18\nThe answer is reasonable.",
        "That makes 18. I hope this answer is of use.",
        "**Answer:** With 2 bags he has **18** pears.",
        "Answer: After 2 days he has 18 pears.",
        "Answer: The 2 girls pay $18.",
        "Answer: He pays $18 for 2 bags.",
        "Here is the task.\n**Question:** What is 2 * 9?\n\\boxed{18}",
        "Let me see.\nProblem: 2 * 9\nAnswer: 18\nProblem: 1 + 1\nAnswer: 2",
        "18\nProblem: 1 + 1\n\\boxed{2}",
    ],
)
def test_the_words_around_an_answer_do_not_hide_it(completion):
    assert given_answer("2", completion) == 18


def test_boxing_several_guesses_earns_nothing():
    for completion in (
        r"\boxed{4} or \boxed{5}",
        r"$\boxed{4}$, $\boxed{5}$",
        r"\boxed{x=4 \text{ or } x=5}",
    ):
        assert not is_correct("4", completion) and not is_correct("5", completion)
    assert is_correct("1/2", r"\boxed{\frac12} or \boxed{0.5}")


def test_restating_the_question_is_not_moving_on():
    assert not moves_on("Let me restate it.\nProblem: 2 * 9\nWe double")
    assert moves_on("18\nProblem: 1 + 1")


def test_equal_formulas_agree_whether_right_or_wrong():
    groups = [["x + 2", "2 + x"], ["(x + 1)^2", "x^2 + 2x + 1"], ["|x|"], ["x"], ["0.5", r"\frac{1}{2}"]]
    for gold in ("x + 2", "7/3"):
        stated = [{given_answer(gold, f"\\boxed{{{each}}}") for each in group} for group in groups]
        assert [len(answers) for answers in stated] == [1] * 5
        assert len(set().union(*stated) - {None}) == 5
    assert given_answer("x + 2", "I do not know.") is None
    assert given_answer("x + 2", "2 + x") == parse_answer("x + 2").value
    assert parse_answer(r"\sqrt{8}") == parse_answer(r"$2\sqrt2$") != parse_answer(r"\sqrt{2}")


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
