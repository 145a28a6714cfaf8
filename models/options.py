"""The types of models' options. A job checks what it is given against them."""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt, MaxLen, MinLen

Size = Annotated[int, Gt(0), Le(1 << 16)]
Depth = Annotated[int, Gt(0), Le(64)]  # how many layers or experts
Sizes = Annotated[tuple[Size, ...], MaxLen(64)]
SomeSizes = Annotated[Sizes, MinLen(1)]
Share = Annotated[float, Ge(0), Lt(1)]
Positive = Annotated[float, Gt(0)]
