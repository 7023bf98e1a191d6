"""The end of an SSD. Suppression is one choice after another, so this is the one kernel that is scalar."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy import float32

from armlet.backends.neon.kernels.base import Frame, Kernel, staged
from armlet.backends.neon.targets import Target
from armlet.backends.neon.vector.values import F32, F64, Value, intrinsic, maximum, minimum


@dataclass(frozen=True)
class Suppression(Kernel):
    """Non-maximum suppression of each of `columns` columns of `rivalry`, whose survivors are merged by score.

    Candidates leave a heap best first, so only those that are looked at are ever decoded. `numbers` holds the score
    threshold, the overlap threshold and the four scales. Each survivor's box and column go to `chosen`.
    """

    def build(self, target: Target) -> Callable[[Frame], None]:
        @staged
        def decode(f: Frame, box: Value, place: Value) -> None:
            offsets = (f.boxes + box * f.box_step).load(4).to(F64) / (f.numbers + 2).load(4).to(F64)
            anchor = (f.anchors + 4 * box).load(4).to(F64)
            centre = (offsets[:2] * anchor[2:] + anchor[:2]).to(F32)
            half = (intrinsic("exp", offsets[2:]) * 0.5 * anchor[2:]).to(F32)
            (f.corners + 4 * place).store(centre - half)
            (f.corners + 4 * place + 2).store(centre + half)

        @staged
        def overlaps(f: Frame, first: Value, second: Value) -> Value:
            def area(sides: Value) -> Value:
                return sides[0] * sides[1]

            a, b = (f.corners + 4 * first).load(4), (f.corners + 4 * second).load(4)
            own, other = area(a[2:] - a[:2]), area(b[2:] - b[:2])
            both = area(maximum(minimum(a[2:], b[2:]) - maximum(a[:2], b[:2]), 0))
            return ~(own <= 0) & ~(other <= 0) & (both / (own + other - both) > f.numbers[1])

        @staged
        def ranks_before(f: Frame, column: Value, a: Value, b: Value) -> Value:
            mine, theirs = (f.rivalry[box * f.rivalry_step + column] for box in (a, b))
            return (mine > theirs) | (mine.equals(theirs) & (a < b))

        def suppression(f: Frame) -> None:
            merged = 0
            for column in range(f.columns):
                size = 0
                for box in range(f.count):
                    f.heap[size] = box
                    size += f.rivalry[box * f.rivalry_step + column] >= f.numbers[0]
                unsorted, kept = size // 2, 0
                while size and kept < f.most_kept:
                    if unsorted:
                        unsorted -= 1
                    else:
                        box, size = f.heap[0], size - 1
                        f.heap[0] = f.heap[size]
                        decode(f, box, kept)
                        rival = 0
                        while rival < kept and not overlaps(f, rival, kept):
                            rival += 1
                        if rival == kept:
                            kept += 1
                            score, at = f.rivalry[box * f.rivalry_step + column], merged
                            while (
                                at and f.rivalry[f.chosen[2 * at - 2] * f.rivalry_step + f.chosen[2 * at - 1]] < score
                            ):
                                f.chosen[2 * at], f.chosen[2 * at + 1] = f.chosen[2 * at - 2], f.chosen[2 * at - 1]
                                at -= 1
                            f.chosen[2 * at], f.chosen[2 * at + 1] = box, column
                            merged += merged < f.most_merged
                    parent = unsorted
                    while 2 * parent + 1 < size:
                        child = 2 * parent + 1
                        child += child + 1 < size and ranks_before(f, column, f.heap[child + 1], f.heap[child]) != 0
                        if not ranks_before(f, column, f.heap[child], f.heap[parent]):
                            break
                        f.heap[parent], f.heap[child], parent = f.heap[child], f.heap[parent], child
            f.found[0] = float32(merged)
            for position in range(merged):
                box, label = f.chosen[2 * position], f.chosen[2 * position + 1]
                scores, previous = box * f.score_step, -1
                decode(f, box, 0)
                for row in range(position * f.row_step, position * f.row_step + f.labels_each):
                    if f.best_labels:  # the best class that ranks after the previous one
                        label = -1
                        for other in range(f.classes):
                            score = f.scores[scores + other]
                            last = f.scores[scores + previous] if previous >= 0 else score
                            follows = previous < 0 or score < last or (score == last and other > previous)
                            if follows and score == score and (label < 0 or score > f.scores[scores + label]):
                                label = other
                        if label < 0:
                            break
                        previous = label
                    for side in range(4):
                        f.out_corners[4 * row + side] = f.corners[side]
                    f.out_labels[row], f.out_scores[row] = float32(label), f.scores[scores + label]

        return suppression
