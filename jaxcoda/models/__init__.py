"""Models: predictors and links, and the modules that map one design row to log shares."""

from jaxcoda.models.absorbed import Absorbed, level_sums
from jaxcoda.models.by_part import ByPart, PartColumns
from jaxcoda.models.constant import Constant
from jaxcoda.models.dense import Dense, Side
from jaxcoda.models.links import Eta, Identity, Link, Nested, Softmax, membership
from jaxcoda.models.model import Model, Pins
from jaxcoda.models.modules import Linear, LogitShares, NestedLogitShares, as_module, template
