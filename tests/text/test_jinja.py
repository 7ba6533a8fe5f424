"""The template engine against jinja2."""

import random

import chat_cases
import outside
import pytest
from chat_cases import ENVIRONMENT, Raised
from programs import ROOT
from text_driver import Driver, Refused

VARIABLES = {
    "s": " Héllo, wörld! ßİΣ ΟΔΟΣ ",
    "quotes": 'it\'s "x" \\ \n\t\x00\x7f\xa0\u200b😀',
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": [None, True, 1.5], "items": "key", "pop": "key", "C": {}},
    "wide": {f"k{i}": i for i in range(40)},
    "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 20}, {"name": "al", "age": 30}],
    "numbers": [0.1, 1e16, 1e15, 1e-5, 1e-4, -0.0, 2.0, 2**64 - 1, -(2**63)],
}


@pytest.fixture(scope="module")
def driver():
    with Driver() as driver:
        yield driver


def check(driver, source, cases):
    """Asserts jinja2's text, its raise_exception message, or a fault where it has one. Counts the texts."""
    template, rendered = None, 0
    for variables in cases:
        try:
            template = template or ENVIRONMENT.from_string(source)
            expected = template.render(variables)
        except Exception as error:
            with pytest.raises(Refused) as refusal:
                print(repr(source[:200]), "gives", repr(driver.render(source, variables)), "instead of", repr(error))
            assert not isinstance(error, Raised) or str(refusal.value) == str(error)
        else:
            assert driver.render(source, variables) == expected, source[:200]
            rendered += 1
    return rendered


def cases_in(name):
    lines = (ROOT / "tests/text" / name).read_text().splitlines()
    return [line.replace("⏎", "\n") for line in lines if line and not line.startswith("# ")]


def as_template(case):
    return case if case.startswith(("{%", "{{", "{#")) else "{{ [" + case + "] }}"


@pytest.mark.parametrize("case", cases_in("jinja_valid.txt"), ids=lambda case: case[:40])
def test_the_language(driver, case):
    assert check(driver, as_template(case), [VARIABLES]) == 1


def test_faults(driver):
    for case in cases_in("jinja_faulty.txt"):
        assert check(driver, as_template(case), [VARIABLES]) == 0, case


def test_white_space_control(driver):
    rng = random.Random(1)

    def gap():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\r", "x", "\u3000"], k=rng.randrange(4)))

    def tag(opener, inside, closer):
        return gap() + opener + rng.choice(["", "", "-", "+"]) + inside + rng.choice(["", "", "-", "+"]) + closer

    makers = [
        lambda: tag("{{", " 1 ", "}}").replace("+}}", "}}"),
        lambda: tag("{#", " note ", "#}"),
        lambda: tag("{%", " if true ", "%}") + tag("{%", " endif ", "%}"),
        lambda: tag("{%", " raw ", "%}").replace("+%}", "%}") + gap() + "{{" + tag("{%", " endraw ", "%}"),
    ]
    for _ in range(1000):
        assert check(driver, "".join(make() for make in rng.choices(makers, k=3)) + gap(), [{}]) == 1


def test_slices_and_searches(driver):
    rng = random.Random(2)
    source = (
        "{{ [s[a:b:c], (s|list)[a:b:c], s[a], s.split(p, a), s.rsplit(p, a), s.split(None, a), s.rsplit(None, a),"
        " s.rfind(p), s.find(p, a), s.count(p), s.replace(p, 'X', a), s.strip(p), s.rpartition(p), s.center(a + 8)] }}"
    )

    def case():
        return {
            "s": "".join(rng.choices("aé😀  ", k=rng.randrange(8))),
            "p": rng.choice(["a", "aa", "é", " "]),
            "a": rng.randrange(-8, 8),
            "b": rng.choice([None, *range(-8, 8)]),
            "c": rng.choice([None, 1, 2, -1, -3]),
        }

    assert check(driver, source, [case() for _ in range(1000)]) == 1000


def all_conversations():
    return [chat_cases.variables(conversation) for conversation in chat_cases.CONVERSATIONS.values()]


def test_the_checkpoints_templates(driver):
    files = sorted((ROOT / "tests/data/checkpoints").glob("*/chat_template.jinja"))
    assert files
    for file in files:
        assert check(driver, file.read_text(), [*all_conversations(), chat_cases.long_conversation()]) >= 10


@pytest.mark.parametrize("index", range(82))
def test_public_template(driver, index):
    file = sorted(outside.llama_cpp_models().glob("*.jinja"))[index]
    source = file.read_text()
    driver("parse", source=source)
    rendered = check(driver, source, [*all_conversations(), chat_cases.long_conversation()])
    # Four speech templates call functions that only llama.cpp has, and so fail under jinja2 too.
    assert rendered > 0 or "tts_norm_" in source, file.name


DOUBLING = "{% set n = namespace(v=START) %}{% for i in range(99) %}{% set n.v = GROW %}{% endfor %}{{ n.v }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% set r = range(2000) %}" + "{% for i in r %}" * 3 + "{% endfor %}" * 3, "steps"),
        ("{% for i in range(2000) %}" * 3 + "x" + "{% endfor %}" * 3, "memory|steps"),
        ("{% set s = 'a' * 10**7 %}{% for i in range(99999) %}{{ 'b' in s }}{% endfor %}", "steps"),
        ("{{ 'a' * 10**12 }}", "memory"),
        ("{{ [1] * 10**12 }}", "memory"),
        ("{{ [1]|tojson(indent=10**12) }}", "memory"),
        ("{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}", "memory"),
        ("{{ '%999999999d' % 1 }}", "width"),
        ("{{ 9 ** (9 ** 9) }}", "128 bits"),
        (DOUBLING.replace("START", "'a'").replace("GROW", "n.v ~ n.v"), "memory"),
        (DOUBLING.replace("START", "[]").replace("GROW", "[n.v, n.v]"), "memory|steps"),
        ("{% set n = namespace() %}{% set n.self = n %}{{ n }}", "deep"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deep"),
        ("{{ " + "(" * 50_000 + "1" + ")" * 50_000 + " }}", "deep"),
        ("{{ " + "-" * 50_000 + "1 }}", "deep"),
        ("{{ " + "not " * 50_000 + "1 }}", "deep"),
        ("{{ 1" + " + 1" * 50_000 + " }}", "deep"),
        ("{{ 1" + " < 1" * 50_000 + " }}", "deep"),
        ("{% if 1 %}" * 50_000, "deep"),
        ("x" * 5_000_000, "larger than"),
    ],
    ids=lambda text: text[:50],
)
def test_budgets(driver, source, cause):
    with pytest.raises(Refused, match=cause):
        driver.render(source)


def test_accumulating_stays_within_budget(driver):
    source = (
        "{% set n = namespace(s='', l=[]) %}{% for i in range(50000) %}"
        "{% set n.s = n.s + 'abcdefg' ~ i %}{% set n.l = n.l + [i] %}{% endfor %}{{ n.s|length }} {{ n.l|sum }}"
    )
    assert driver.render(source) == f"{sum(7 + len(str(i)) for i in range(50000))} {sum(range(50000))}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n\n{{ 1 + }}", "template line 3: expected an expression, but found '}}'"),
        ("\n{{ user.name }}", "template line 2: 'user' is undefined"),
        ("{% include 'x' %}", "template line 1: the tag 'include' is out of place or not supported"),
        ("{{ 'x'|wordwrap }}", "template line 1: the filter or test 'wordwrap' is not supported"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_messages(driver, source, message):
    with pytest.raises(Refused) as refusal:
        driver.render(source)
    assert str(refusal.value) == message


def test_a_damaged_template_renders_or_is_refused(driver):
    rng = random.Random(3)
    sources = [as_template(case) for case in cases_in("jinja_valid.txt")]
    outcomes = set()
    for _ in range(5000):
        head, tail = rng.sample(sources, 2) if rng.random() < 0.3 else [rng.choice(sources)] * 2
        cut = rng.randrange(len(head))
        try:
            outcomes.add(type(driver.render(head[:cut] + tail[cut + rng.randrange(6) :], VARIABLES)))
        except Refused:
            outcomes.add(Refused)
    assert outcomes == {str, Refused}
