"""The algorithms. Each is a loss, in a file of its own and a line of this dict."""

from impala.algorithms.impala import Impala
from impala.algorithms.trainer import Algorithm

ALGORITHMS: dict[str, type[Algorithm]] = {
    "impala": Impala,
}
