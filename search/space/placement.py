"""The keys that say where trials run and where their files go. A resume may change `resources`."""

from typing import Annotated, Literal

from pydantic import Field

from search.space.section import Count, Section


class Resources(Section):
    gpus_per_trial: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    cpus_per_trial: Count | Literal["auto"] = "auto"
    concurrency: Count | Literal["auto"] = "auto"


class Checkpoints(Section):
    storage: str | None = None
    every_seconds: Annotated[float, Field(ge=0)] = 30
    keep: Count = 3
