"""The choice of a vector space and a kind of tree for a feature."""

from eulerdb.features.registry import get_traits
from eulerdb.features.spec import MAX_KDTREE_DIM, Feature
from eulerdb.index.binary_ivf import BinaryIVF
from eulerdb.index.ivf import IVF
from eulerdb.index.kdtree import KDTree
from eulerdb.index.space import BinarySpace, KeypointSpace, VectorSpace
from eulerdb.index.tree_type import TreeType


def create_tree_type(feature: Feature) -> TreeType:
    if get_traits(feature).has_keypoints:
        return BinaryIVF(KeypointSpace(feature))
    space = BinarySpace(feature) if feature.metric == "hamming" else VectorSpace(feature)
    return KDTree(space) if feature.dim <= MAX_KDTREE_DIM else IVF(space)
