"""`forklab world`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forklab.errors import InputError


def world(
    file: Annotated[str, Argument(help="A world's file, or a bundled one such as separable or drift.")],
    history: Annotated[str, Option(help="Tokens seen so far, such as 1,0,2.")] = "",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the world's definition.")] = False,
    spacing: Annotated[int, Option(min=1, max=1000, help="Tokens between a multi-step world's actions.")] = 4,
    horizon: Annotated[int, Option(min=1, max=1000, help="The most actions to give its kernel for.")] = 4,
) -> None:
    """Describe a hidden Markov world: its kernel, its Bayes loss, and the belief after a history."""
    from forklab.worlds.catalog import parse_world, world_definition
    from forklab.worlds.kernel import kernel, nuisance_factor

    if not re.fullmatch(r"\s*(\d{1,9}(\s*,\s*\d{1,9})*)?\s*", history):
        raise InputError(f"--history {history!r}: write token numbers with commas between, such as 1,0,2.")
    definition, tokens = world_definition(file, Path()), [int(word) for word in re.findall(r"\d+", history)]
    if "moves" in definition:
        if tokens:
            raise InputError(
                f"{file}, --history: in a multi-step world, tokens alone give no belief. Remove it."
            )
        steered = _steered_facts(definition, spacing, horizon)
        print(
            json.dumps({"format": 1, **steered, "definition": definition})
            if as_json
            else _by_horizon(steered)
        )
        return
    process = parse_world(definition)
    try:
        belief = process.belief(tokens)
    except InputError as error:
        raise InputError(f"{file}, --history: {error}") from None
    facts = {
        "states": len(process.classes),
        "tokens": process.tokens,
        "classes": process.membership.shape[1],
        "token_classes": process.token_classes.tolist(),
        "separable": nuisance_factor(process) is not None,
        "kernel": kernel(process).dimensions(),
        "entropy_rate": process.entropy_rate(),
        "history": tokens,
        "belief": belief.tolist(),
        "class_marginal": (belief @ process.membership).tolist(),
        "next_token": (belief @ process.emissions).tolist(),
    }
    print(json.dumps({"format": 1, **facts, "definition": definition}) if as_json else _in_words(facts))


def _steered_facts(definition: dict[str, Any], spacing: int, horizon: int) -> dict[str, Any]:
    from forklab.worlds.catalog import parse_steered

    world = parse_steered(definition)
    horizons = [
        {"horizon": left, "kernel": world.kernel_dimensions(spacing, left)}
        | {"factors": world.factor_times(spacing, left) if world.factors else []}
        for left in range(1, horizon + 1)
    ]
    sizes = {"states": len(world.rewards), "tokens": world.process.tokens, "actions": len(world.moves)}
    return sizes | {"spacing": spacing, "horizons": horizons}


def _by_horizon(facts: dict[str, Any]) -> str:
    lines = [
        "{states} states, {tokens} tokens and {actions} actions, with a spacing of {spacing}.".format(
            **facts
        ),
        "Dimension of the reward-null kernel, by the number of actions left:",
    ]
    for row in facts["horizons"]:
        times = f" The factors matter: {', '.join(row['factors'])}." if row["factors"] else ""
        sizes = "{plans} for fixed plans, {policies} for all policies.".format(**row["kernel"])
        lines.append(f"  {row['horizon']}: {sizes}{times}")
    return "\n".join(lines)


def _in_words(facts: dict[str, Any]) -> str:
    after = f"After {', '.join(map(str, facts['history']))}" if facts["history"] else "Before any token"
    twins = "not separable, so twins are approximate"
    if facts["separable"]:
        twins = "separable, so twins are exact"
    lines = [
        "{states} states in {classes} classes, and {tokens} tokens; ".format(**facts) + f"{twins}.",
        f"Class that each token answers for: {' '.join(map(str, facts['token_classes']))}",
        "Reward-null kernel: dimension {dim}, of which {dim_visible} visible in the next token and "
        "{dim_invisible} invisible.".format(**facts["kernel"]),
        "Bayes loss in the long run: {:.4f} to {:.4f} nats per token.".format(*facts["entropy_rate"]),
        f"{after}:",
    ]
    for name in ("belief", "class_marginal", "next_token"):
        lines.append(f"  {name.replace('_', ' '):15}" + " ".join(f"{value:.4f}" for value in facts[name]))
    return "\n".join(lines)
