"""The types of models' options. A job checks what it is given against them."""

from typing import Annotated

from annotated_types import Ge, Gt, Lt, MinLen

Size = Annotated[int, Gt(0)]
Sizes = tuple[Size, ...]
SomeSizes = Annotated[Sizes, MinLen(1)]
Share = Annotated[float, Ge(0), Lt(1)]
Positive = Annotated[float, Gt(0)]
