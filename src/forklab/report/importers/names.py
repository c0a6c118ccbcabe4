"""What the name of an imported column, eval or metric says about its numbers."""

import re

from forklab.study.evals import Direction

_ERROR = re.compile(
    r"(.*_)?(std_?(err|error|dev)?|standard_(error|deviation)|ci\d*|p_?value)(_.*)?"
    r"|(.*_)?(se|sem|sd|var|variance)|(se|sem|sd|var)_(acc|accuracy|loss|score)|.*(acc|accuracy|loss)_(low|high)"
)
_SCORE = re.compile(
    r"(.*_)?(acc|accuracy|f1|exact_match|pass@\d+|loss|ppl|perplexity|score|refusal|reward)(_.*)?"
)
_SETTING = re.compile(
    r"(.*_)?(lr|learning_rate|epochs?|batch_size|weight_decay|warmup|dropout|momentum|beta\d|grad_norm|grad_acc"
    r"|runtime|timestamp|duration|elapsed|wall_?(time|clock)|per_(sec|second|step)|throughput|mfu|t?flops|flos)(_.*)?"
    # These words also occur within the names of benchmarks, as in `time_qa`, so they must end the name.
    r"|(.*_)?(steps?|iter(ation)?s?|tokens(_seen)?|time(_m?s)?|secs?|seconds|minutes|hours|size|id|version|date"
    r"|seed|params|parameters|n|count|temperature|top_[pk]|seq_len|max_len(gth)?|layers|gpus|rank|alpha|beta"
    r"|eps(ilon)?|checkpoint|ckpt|[gm]b)"
    r"|(n|num|wandb)_.*|name|run|sweep|created|items|samples|sample_len|shots?|fewshot|bs|wd|low|high"
)
_TRACKED = re.compile(r"(config|params|tags|system)[./].*")  # Trackers put these before what is no metric.
_LOWER = re.compile(r"(.*_)?(loss|nll|perplexity|ppl|bits_per_byte|bpb)")
_HIGHER = re.compile(r"(.*_)?(acc|acc_norm|accuracy|exact_match|f1|pass@\d+)")
_UNBOUNDED = re.compile(r"(?:.*_)?(loss|nll|perplexity|ppl|bits_per_byte|bpb|kl|entropy|likelihood)(?:_.*)?")
_UNITS = {"nll": "loss", "ppl": "perplexity", "bpb": "bits_per_byte"}
_PERCENT = re.compile(r"(.*_)?(pct|percent(age)?|%)")


def _words(name: str) -> str:
    """`eval/Accuracy` is `eval_accuracy`. An lm-eval filter, which follows a comma, is dropped."""
    return "_".join(re.findall(r"[^\W_]+(?:@\d+)?|%", name.partition(",")[0].lower()))


def is_no_score(name: str) -> bool:
    """Whether it names a standard error, a setting, a count or a time."""
    if _TRACKED.fullmatch(name) or _ERROR.fullmatch(_words(name)):
        return True
    return bool(_SETTING.fullmatch(_words(name))) and not is_score(name)


def is_score(name: str) -> bool:
    """Whether a word in it names a score, as in `val_acc_epoch`."""
    return bool(_SCORE.fullmatch(_words(name).replace("grad_acc", "")) or usual_direction(name))


def usual_direction(name: str) -> Direction | None:
    if _LOWER.fullmatch(_words(name)):
        return "lower"
    return "higher" if _HIGHER.fullmatch(_words(name)) else None


def unit_of(name: str) -> str:
    """Such as `loss` or `perplexity`, if the name is that of a quantity which is never a rate."""
    found = _UNBOUNDED.fullmatch(_words(name))
    return _UNITS.get(found[1], found[1]) if found else ""


def is_share(name: str) -> bool:
    """Whether it names a rate, which is written as a fraction or in percent."""
    return bool(_HIGHER.fullmatch(_words(name)) or _PERCENT.fullmatch(_words(name)))


def is_per_token(name: str) -> bool:
    per_text = re.search(r"(word|byte|char)_", _words(name))
    return unit_of(name) in ("loss", "perplexity", "kl", "entropy") and not per_text
