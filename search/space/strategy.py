"""The keys that say how to sample configurations and when to stop a trial early."""

from typing import Annotated, Literal

from pydantic import Field

from search.space.section import Positive, Section

Method = Literal["guided", "tpe", "gp", "random", "qmc", "grid"]
DEFAULT_METHOD: Method = "random"


class EarlyTerminate(Section):
    type: Literal["asha", "none"] = "asha"
    min_epochs: Positive | Literal["auto"] = "auto"
    eta: Annotated[float, Field(gt=1)] = 4
