"""The kernel of argsort, top_k and argmax, which finds the first `count` indexes of each row's sorted order.

A key holds a value's rank above its index, so no two are equal, and equal values keep their order. A heap in scratch
keeps the smallest keys so far, with the largest of them on top.
"""

from kernels_cpu.native import Pointer, Task, as_longs, inline, share


@inline
def key_of(bits: int, index: int, direction: int) -> int:
    """Return the sort key of the float with these bits at this index."""
    size = bits & 0x7FFFFFFF
    rank = 0x7FFFFFFF if size > 0x7F800000 else -size if bits < 0 else size  # NaN is the largest, and the zeros are one
    return (rank * direction << 32) + index


@inline
def sink(heap: Pointer, size: int, at: int, key: int) -> None:
    """Put a key at `at`, or as far below as it belongs."""
    child = 2 * at + 1
    while child < size:
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] < key:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = key


@inline
def order_row(output: Pointer, values: Pointer, width: int, count: int, direction: int, heap: Pointer) -> None:
    """Write the first `count` indexes of a row's sorted order.

    `values` points at the floats' bits, and `direction` is 1 for ascending or -1.
    """
    for index in range(count - 1, -1, -1):
        sink(heap, count, index, key_of(values[index], index, direction))
    for index in range(count, width):
        key = key_of(values[index], index, direction)
        if key < heap[0]:
            sink(heap, count, 0, key)
    for last in range(count - 1, -1, -1):
        output[last] = heap[0] & 0x7FFFFFFF
        sink(heap, last, 0, heap[last])


@inline
def first_in_order(
    task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int, width: int, count: int, direction: int
) -> None:
    """Do `order_row` for each row."""
    for row in share(task, length[0] * inner):
        order_row(output + row * count, x + row * width, width, count, direction, as_longs(task.scratch))
