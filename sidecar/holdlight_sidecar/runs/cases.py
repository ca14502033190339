"""Rows of samples as the per-case arrays that the hold rule takes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.scores.case_scores import Groups, repeated_for_groups
from holdlight_sidecar.stats.hold import Read

CASE_COLUMNS = ["case_id", "slice", "cluster"]


@dataclass(frozen=True)
class Cases:
    """The cases of a set, in the order that numbers them for the hold rule."""

    table: pa.Table

    @classmethod
    def none(cls) -> "Cases":
        return cls(pa.schema(dict.fromkeys(CASE_COLUMNS, pa.string())).empty_table())

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def including(self, samples: pa.Table) -> "Cases":
        """With any cases that these samples name for the first time; else this very object."""
        unseen = samples.filter(pc.invert(pc.is_in(samples["case_id"], self.table["case_id"])))
        if not unseen.num_rows:
            return self
        _, firsts = np.unique(pc.index_in(unseen["case_id"], unseen["case_id"]).to_numpy(), return_index=True)
        return Cases(
            pa.concat_tables([self.table, unseen.select(CASE_COLUMNS).take(firsts)]).combine_chunks()
        )

    def indices(self, case_ids: pa.Array | pa.ChunkedArray) -> NDArray[np.intp]:
        return np.asarray(pc.index_in(case_ids, self.table["case_id"]).to_numpy(), np.intp)

    def among(self, case_ids: Collection[str]) -> list[int]:
        """The indices of those cases that it has. A harness's can leak before any read has named them."""
        named = pc.is_in(self.table["case_id"], pa.array(list(case_ids), pa.string()))
        return list(np.flatnonzero(named).tolist())  # Older pyarrow crashes on an empty set.

    def slices(self) -> list[str | None] | None:
        column = self.table["slice"]
        return None if column.null_count == len(column) else column.to_pylist()

    def clusters(self) -> NDArray[np.intp] | None:
        """A case that names no cluster is one of its own."""
        column = self.table["cluster"]
        if column.null_count == len(column):
            return None
        first_of_cluster = pc.index_in(column, column).to_numpy()
        own = np.where(column.is_null().to_numpy(), np.arange(len(column)), first_of_cluster)
        return np.unique(own, return_inverse=True)[1]

    def read(self, samples: pa.Table, groups: Groups = ()) -> Read:
        """Each case's mean over its scorable samples, with the tokens that they took."""
        indices = self.indices(samples["case_id"])
        read = mean_scores(len(self), indices, samples["score"].to_numpy())
        tokens = np.bincount(indices, np.nan_to_num(samples["tokens"].to_numpy()), len(self)).astype(float)
        if not groups:
            return replace(read, tokens=tokens)
        members = self.indices(pa.array(chain.from_iterable(groups), pa.string()))
        read.asked[members] = True
        weights = np.ones(len(self), np.intp)
        weights[members] = [size for group in groups for size in (len(group), *[0] * len(group[1:]))]
        return replace(read, tokens=tokens, weights=weights)

    def pass_at(self, samples: pa.Table, k: int, best: float, groups: Groups = ()) -> NDArray[np.float64]:
        """Each case's chance that one of `k` samples gets the `best` score, times its weight."""
        indices, scores = self.indices(samples["case_id"]), samples["score"].to_numpy()
        right, scored = (
            np.bincount(indices[m], minlength=len(self)) for m in (scores == best, ~np.isnan(scores))
        )
        chances, weights = pass_at(k, right, scored), self.read(samples, groups).weights
        return chances if weights is None else np.where(weights, weights * chances, 0.0)


def mean_scores(cases: int, indices: NDArray[np.intp], scores: NDArray[np.float64]) -> Read:
    scored = ~np.isnan(scores)
    counts = np.bincount(indices[scored], minlength=cases)
    sums = np.bincount(indices[scored], scores[scored], minlength=cases)
    means = np.divide(sums, counts, out=np.full(cases, np.nan), where=counts > 0)
    return Read(asked=np.bincount(indices, minlength=cases) > 0, scores=means)


def output_stats(samples: pa.Table, groups: Groups = ()) -> wire.Texture:
    """What can move a score without the policy's skill moving."""
    samples = repeated_for_groups(samples, groups)
    return wire.Texture(
        truncated_share=pc.mean(pc.equal(samples["finish_reason"], "length")).as_py(),
        mean_tokens=pc.mean(samples["tokens"]).as_py(),
        no_answer_share=pc.mean(pc.equal(samples["found_answer"], "")).as_py(),
        unscorable_share=samples["score"].null_count / max(samples.num_rows, 1),
    )


def pass_at(k: int, right: ArrayLike, samples: ArrayLike) -> NDArray[np.float64]:
    """Each case's unbiased estimate, 1 − C(wrong, k) / C(samples, k); NaN where it has under k samples."""
    drawn = np.asarray(samples, float)
    wrong = drawn - np.asarray(right, float)
    all_wrong = np.ones_like(drawn)
    for taken in range(min(k, int(drawn.max(initial=0)))):
        all_wrong *= np.maximum(wrong - taken, 0) / np.maximum(drawn - taken, 1)
    return np.where(drawn >= k, 1 - all_wrong, np.nan)
