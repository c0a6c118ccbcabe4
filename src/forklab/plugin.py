"""What a plugin builds on. These names stay importable from here, wherever their definitions move."""

from forklab.data.rows import Row
from forklab.data.sources.base import BaseSource, Pin
from forklab.data.sources.generated import BaseGenerator
from forklab.evals.base import BaseEval, DataEval, items_from_rows
from forklab.evals.generation import GenerationEval, JudgedEval
from forklab.evals.items import EvalContext, Item, Measurement, Sources
from forklab.evals.judges.base import BaseJudge
from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.contrasts.base import AcrossUpdate, AtStage, Comparison
from forklab.stats.terms import Term
from forklab.study.keying import Files, Indirect, MeasurementOnly, Unkeyed
from forklab.study.tasks import BaseTask
from forklab.tasks.problems import Draft
from forklab.train.objective import Batches, Objective, StepBatch, Unit
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.stage import ChatStage, StageInputs, TrainedStage, TrainingSetup
