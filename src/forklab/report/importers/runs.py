"""The columns of a table that describe its runs: their state, their tokenizer and their planned looks."""

import re

import numpy as np
import pandas as pd

from forklab.data.rows import excerpt
from forklab.errors import InputError
from forklab.stats.records import LOOKS, Failure

_STATE = re.compile(r"((run|job|info|attributes)[_./])?(state|status|lifecycle_stage)")
# In the words of W&B, MLflow, Slurm and their like.
_UNFINISHED = re.compile(
    r"crashed|failed|failure|error(ed)?|killed|aborted|stopped|interrupted|cancell?ed( by .*)?"
    r"|preempt(ed|ing)|timeout|timed.out|oom|out.of.memory|node.fail|diverged|deleted|unfinished|incomplete"
    r"|running|in.progress|pending|scheduled|queued"
)
_TOKENIZER = re.compile(r"(.*[_./])?(tokenizer(_name|_path|_name_or_path)?|vocab_size)")


def describes_run(column: str) -> bool:
    return bool(_STATE.fullmatch(column)) or column == LOOKS


def _unfinished_states(table: pd.DataFrame) -> pd.Series:
    """For each row, the state of its run if that did not finish, and else an empty text."""
    states = pd.Series("", table.index, dtype=object)
    for column in filter(_STATE.fullmatch, table.columns):
        words = table[column].str.lower()
        unfinished = words.isin([word for word in words.unique() if _UNFINISHED.fullmatch(word)]).to_numpy()
        if unfinished.any() and not _is_about_items(table, unfinished):
            states = states.mask(unfinished, words.to_numpy())
    return states


def _is_about_items(table: pd.DataFrame, unfinished: np.ndarray) -> bool:
    """Whether some items of one run `failed` and others did not, as a model's programs fail their tests."""
    run = [column for column in ("arm", "seed", "stage", "eval") if column in table]
    by_item = table.assign(Unfinished=unfinished).groupby([*run, "item"])["Unfinished"].mean()
    by_run = by_item.groupby(run).agg(["min", "max"])
    return bool(((by_run["min"] == 0) & (by_run["max"] == 1)).any())


def without_unfinished(table: pd.DataFrame, scores: list[str]) -> tuple[pd.DataFrame, tuple[Failure, ...]]:
    """Empties the scores of runs that did not finish. A run that was repeated leaves only its repeat."""
    states = _unfinished_states(table)
    unfinished = (states != "").to_numpy()
    if not unfinished.any():
        return table, ()
    if unfinished.all():
        raise InputError(f"{table.index[0]}: this run is '{states.iloc[0]}', and no other has finished.")
    key = [column for column in ("arm", "seed", "stage", "eval", "metric", "item") if column in table]
    order = unfinished.argsort(kind="stable")
    repeated = table.iloc[order].duplicated(key).to_numpy()[order.argsort()]
    # A run may have crashed before it logged its arm or its seed.
    unknown = (table[key] == "").drop(columns="metric", errors="ignore").any(axis=1).to_numpy()
    lost = unfinished & ~repeated
    runs = zip(table.index[lost], table["arm"][lost], table["seed"][lost], states[lost], strict=True)
    failures = {
        Failure(f"{arm}/seed {seed}" if arm and seed else line, f"its state is '{state}'"): None
        for line, arm, seed, state in runs
    }
    table = table.assign(**{column: table[column].mask(unfinished, "") for column in scores})
    return table[~(unfinished & (repeated | unknown))].copy(), tuple(failures)


def tokenizers_differ(table: pd.DataFrame) -> bool:
    columns = filter(_TOKENIZER.fullmatch, table.columns)
    return any(len(set(table[column].unique()) - {""}) > 1 for column in columns)


def planned_looks(table: pd.DataFrame) -> tuple[int, ...]:
    """The looks that the `items.csv` of a study with `until` carries on every row."""
    if LOOKS not in table:
        return ()
    texts = table[LOOKS][table[LOOKS] != ""].drop_duplicates()
    for at, (line, text) in enumerate(texts.items()):
        if at or not re.fullmatch(r"[0-9]{1,6}([ ,;]+[0-9]{1,6})*", text):
            raise InputError(
                f"{line}: '{LOOKS}' is {excerpt(text)}. It must hold the numbers of seeds at the planned "
                "looks, as in 5 10 20, and the same on every row."
            )
    return tuple(int(count) for text in texts for count in re.findall("[0-9]+", text))
