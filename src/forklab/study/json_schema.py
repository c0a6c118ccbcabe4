"""The JSON Schema of study files, with every kind that is installed."""

import logging
import pkgutil
from typing import Any

from pydantic.json_schema import models_json_schema

from forklab import kinds
from forklab.errors import InputError
from forklab.study.schema import StudyFile

_FAMILIES = (kinds.STAGES, kinds.SOURCES, kinds.TASKS, kinds.EVALS, kinds.JUDGES, kinds.CONTRASTS)


def json_schema() -> dict[str, Any]:
    classes: dict[kinds.Family, list[Any]] = {family: [] for family in _FAMILIES}
    for family in _FAMILIES:
        for name in family.names():
            try:
                classes[family].append(family.load(name))
            except InputError as error:
                logging.getLogger(__name__).warning("The schema leaves out a kind: %s", error)
    models = [StudyFile, *(kind for found in classes.values() for kind in found)]
    references, schema = models_json_schema([(model, "validation") for model in models])
    # The fields are declared with a family's base class, which stands for any of its kinds.
    for family, found in classes.items():
        any_kind = {"anyOf": [references[kind, "validation"] for kind in found]}
        schema["$defs"][pkgutil.resolve_name(family.base).__name__] = any_kind
    return schema["$defs"].pop("StudyFile") | schema
