"""The inner loops of the tokenizers: longest match, WordPiece, Unigram, BPE, and SentencePiece's character maps.

Text is valid UTF-8. A kernel that tokenizes writes the number of tokens and then the tokens. Each byte gives at
most one, or in WordPiece two, since a word's mark may be a token of its own.

numba cannot type an assignment expression in a `while` loop, so there are none.
"""

from typing import NamedTuple

from kernels_cpu.native import Pointer, Task, inline

NONE = -1
_END = 0xFF  # follows each key, and is in no text
_SPACE = 0x20
_CONTINUATION = 0b10  # the top bits of every byte of a character but the first
_IS_VALUE, _ENDS_RULE, _IS_SHIFTED = 1 << 31, 1 << 8, 1 << 9  # bits of a unit in a character map


class _Trie(NamedTuple):
    """A trie of bytes, whose nodes are offsets into its keys. The root is 0.

    A node's first child is the next offset. So only the edge at which a key leaves all earlier ones is stored.
    """

    nodes: Pointer  # each has its value in the top 24 bits, and the keys' byte at its offset below that
    edges: Pointer  # a hash table of (parent, child), in which the child of a free slot is 0
    slots: int


@inline
def _slot(trie: _Trie, node: int, byte: int) -> int:
    """Return the slot of an edge, or the free one where it would be."""
    slot = (((node << 8 | byte) & 0xFFFFFFFF) * 0x61C88647 & 0xFFFFFFFF) * trie.slots >> 32
    while trie.edges[2 * slot + 1]:
        if trie.edges[2 * slot] == node and trie.nodes[trie.edges[2 * slot + 1] - 1] & 0xFF == byte:
            break
        slot = slot + 1 if slot + 1 < trie.slots else 0
    return slot


@inline
def _child(trie: _Trie, node: int, byte: int) -> int:
    child = node + 1 if trie.nodes[node] & 0xFF == byte else trie.edges[2 * _slot(trie, node, byte) + 1]
    return child if child else NONE


@inline
def _descend(trie: _Trie, node: int, text: Pointer, start: int, stop: int) -> int:
    """Return the node that some bytes lead to. Either node may be `NONE`."""
    while start < stop and node != NONE:
        node, start = _child(trie, node, text[start]), start + 1
    return node


@inline
def _value(trie: _Trie, node: int) -> int:
    return NONE if node == NONE else trie.nodes[node] >> 8


@inline
def _longest(trie: _Trie, node: int, text: Pointer, start: int, stop: int) -> tuple[int, int]:
    """Return the value and the end of the longest key that goes on from a node, or `NONE` and `start`."""
    value, end = _value(trie, node) if node else NONE, start
    while start < stop and node != NONE:
        node, start = _child(trie, node, text[start]), start + 1
        if _value(trie, node) != NONE:
            value, end = _value(trie, node), start
    return value, end


@inline
def _character_bytes(first: int) -> int:
    return 1 + (first >= 0xC0) + (first >= 0xE0) + (first >= 0xF0)


@inline
def build_trie(task: Task, nodes: Pointer, edges: Pointer, slots: int, given: Pointer, count: int) -> None:
    """Fill in a trie with a `given` value for each key. Of equal keys the last counts."""
    trie, at = _Trie(nodes, edges, slots), 0
    for key in range(count):
        node = 0
        while nodes[at] & 0xFF != _END:
            child = _child(trie, node, nodes[at] & 0xFF)
            if child == NONE:
                slot, child = _slot(trie, node, nodes[at] & 0xFF), at + 1
                edges[2 * slot], edges[2 * slot + 1] = node, child
            node, at = child, at + 1
        nodes[node], at = given[key] << 8 | nodes[node] & 0xFF, at + 1


@inline
def longest_match(
    task: Task, tokens: Pointer, text: Pointer, length: int, nodes: Pointer, edges: Pointer, slots: int,
    unknown: int,
) -> None:  # fmt: skip
    """Take the longest token at each place. A byte that starts none is `unknown`."""
    trie, at, count = _Trie(nodes, edges, slots), 0, 0
    while at < length:
        token, end = _longest(trie, 0, text, at, length)
        count, at = count + 1, max(end, at + 1)
        tokens[count] = unknown if token == NONE else token
    tokens[0] = count


@inline
def _is_punctuation(byte: int) -> bool:
    letter = byte | 0x20
    return (byte > _SPACE) & (byte < 0x7F) & ((letter < 0x61) | (letter > 0x7A)) & ((byte < 0x30) | (byte > 0x39))


@inline
def word_pieces(
    task: Task, tokens: Pointer, text: Pointer, length: int, nodes: Pointer, edges: Pointer, slots: int,
    unknown: int, max_characters: int, mark: Pointer, mark_length: int,
) -> None:  # fmt: skip
    """Take the longest tokens of each word, as if it had a mark in place of the space before it.

    Each of ASCII's punctuation marks is a word, as if it had a space on each side. A word is `unknown` if it has
    more than `max_characters` with its mark, or if any part of it has no token.
    """
    trie, at, count = _Trie(nodes, edges, slots), 0, 0
    marked = _descend(trie, 0, mark, 0, mark_length)
    while at < length:
        if text[at] == _SPACE:
            at += 1
            continue
        is_alone, stop, before = _is_punctuation(text[at]), at + 1, count
        node, characters = (marked, 2) if at or is_alone else (0, 1)
        while not (is_alone or stop == length or text[stop] == _SPACE or _is_punctuation(text[stop])):
            stop, characters = stop + 1, characters + (text[stop] >> 6 != _CONTINUATION)
        token = NONE if characters > max_characters else 0
        while at < stop and token != NONE:
            token, at = _longest(trie, node, text, at, stop)
            count, node = count + 1, 0
            tokens[count] = token
        if token == NONE:
            count = before + 1
            tokens[count] = unknown
        at = stop
    tokens[0] = count


@inline
def best_path(
    task: Task, tokens: Pointer, text: Pointer, length: int, nodes: Pointer, edges: Pointer, slots: int,
    unknown: int, scores: Pointer, totals: Pointer, lengths: Pointer, last_tokens: Pointer,
) -> None:  # fmt: skip
    """Take the tokens whose scores sum highest, from the last to the first, by the Viterbi algorithm.

    A character that is no token scores as `NONE`, and a run of those is one `unknown`. The last three arguments
    describe the best path to each offset, and start as zeros.
    """
    trie, start, reach = _Trie(nodes, edges, slots), 0, 0
    while start < length:
        # Where no token reaches across, the sums start anew, so that their rounding does not depend on earlier text.
        total, following = totals[start] if start < reach else 0.0, start + _character_bytes(text[start])
        node, stop = 0, start
        while stop < following or (stop < length and node != NONE):
            node, stop = _descend(trie, node, text, stop, stop + 1), stop + 1
            token = _value(trie, node)
            if token != NONE or stop == following:
                reach = max(reach, stop)
                if not lengths[stop] or total + scores[token] > totals[stop]:
                    totals[stop], lengths[stop], last_tokens[stop] = total + scores[token], stop - start, token
        start = following
    count = 0
    while start:
        token = unknown if last_tokens[start] == NONE else last_tokens[start]
        if not (count and token == unknown and tokens[count] == unknown):
            count += 1
            tokens[count] = token
        start -= lengths[start]
    tokens[0] = count


class _Pieces(NamedTuple):
    """A word under BPE, as a linked list. Each piece is at the index of its first character."""

    starts: Pointer  # in bytes
    previous: Pointer
    following: Pointer
    nodes: Pointer  # in the trie of merges
    ranks: Pointer  # of the merge with the following piece


@inline
def _push(heap: Pointer, size: int, entry: int) -> None:
    while size and heap[(size - 1) >> 1] > entry:
        heap[size], size = heap[(size - 1) >> 1], (size - 1) >> 1
    heap[size] = entry


@inline
def _pop(heap: Pointer, size: int) -> int:
    least, last, at = heap[0], heap[size - 1], 0
    while 2 * at + 2 < size:
        child = 2 * at + 1 + (heap[2 * at + 2] < heap[2 * at + 1])
        if heap[child] >= last:
            break
        heap[at], at = heap[child], child
    heap[at] = last
    return least


@inline
def _merge_word(merges: _Trie, joiner: int, word: Pointer, size: int, pieces: _Pieces, heap: Pointer) -> None:
    """Join the pair with the lowest rank, the leftmost on a tie, until none has a rank."""
    starts, previous, following, nodes, ranks = pieces
    queued, left, stop = 0, 0, size  # the pieces from `left` to `stop` have new pairs
    while True:
        while left < stop:
            right, node = following[left], nodes[left]
            if node != NONE and joiner != NONE:
                node = _child(merges, node, joiner)
            node = _descend(merges, node, word, starts[right], starts[following[right]]) if right < size else NONE
            ranks[left] = rank = _value(merges, node)
            if rank != NONE:
                _push(heap, queued, rank << 32 | left)
                queued += 1
            left = right
        if not queued:
            return
        entry, queued = _pop(heap, queued), queued - 1
        at = entry & 0xFFFFFFFF
        if ranks[at] == entry >> 32:  # or else a neighbour has changed since
            right = following[at]
            following[at] = stop = following[right]
            nodes[at] = _descend(merges, nodes[at], word, starts[right], starts[stop])
            ranks[right], previous[stop], left = NONE, at, max(previous[at], 0)


@inline
def merge_pairs(
    task: Task, tokens: Pointer, text: Pointer, length: int, nodes: Pointer, edges: Pointer, slots: int,
    merge_nodes: Pointer, merge_edges: Pointer, merge_slots: int, joiner: int, whole: int,
    unknown: int, byte_tokens: Pointer, sizes: Pointer, work: Pointer, width: int, heap: Pointer,
) -> None:  # fmt: skip
    """Run BPE on words of these sizes in characters. A merge's key is its two pieces, around any `joiner` byte.

    A word that starts with the byte `whole` is not merged if it is a token. A piece that is no token is `unknown`, or
    without that its bytes. `work` has five rows, and `heap` two, of a `width` above the longest word's.
    """
    trie, merges = _Trie(nodes, edges, slots), _Trie(merge_nodes, merge_edges, merge_slots)
    pieces = _Pieces(work, work + width, work + 2 * width, work + 3 * width, work + 4 * width)
    starts, previous, following, piece_nodes, _ = pieces
    done = number = count = starts[0] = 0
    while done < length:
        word, size = text + done, sizes[number]
        for at in range(size):
            starts[at + 1], previous[at], following[at] = (
                starts[at] + _character_bytes(word[starts[at]]),
                at - 1,
                at + 1,
            )
            piece_nodes[at] = _descend(merges, 0, word, starts[at], starts[at + 1])
        if word[0] == whole and _value(trie, _descend(trie, 0, word, 0, starts[size])) != NONE:
            following[0] = size
        else:
            _merge_word(merges, joiner, word, size, pieces, heap)
        at = 0
        while at < size:
            start, stop, at = starts[at], starts[following[at]], following[at]
            token = _value(trie, _descend(trie, 0, word, start, stop))
            token = unknown if token == NONE else token
            for offset in range(start, stop if token == NONE else start + 1):
                count += 1
                tokens[count] = byte_tokens[word[offset]] if token == NONE else token
        done, number = done + starts[size], number + 1
    tokens[0] = count


@inline
def _children(units: Pointer, index: int) -> int:
    return index ^ ((units[index] & 0xFFFFFFFF) >> 10 << (8 if units[index] & _IS_SHIFTED else 0))


@inline
def map_characters(
    task: Task, size: Pointer, output: Pointer, capacity: int, text: Pointer, length: int, units: Pointer, count: int,
    replacements: Pointer,
) -> None:  # fmt: skip
    """Apply the longest rule at each place, and write as much of the result as fits.

    `size` gets the length of the whole, or `NONE` if a rule has no replacement.
    """
    start = written = 0
    while start < length:
        node, at, replacement, end = _children(units, 0), start, NONE, start + _character_bytes(text[start])
        while at < length and text[at]:
            index = node ^ text[at]
            if index >= count or units[index] & (_IS_VALUE | 0xFF) != text[at]:
                break
            node, at = _children(units, index), at + 1
            if units[index] & _ENDS_RULE and (at == length or text[at] >> 6 != _CONTINUATION):
                if node >= count or not units[node] & _IS_VALUE:
                    size[0] = NONE
                    return
                replacement, end = units[node] & (_IS_VALUE - 1), at
        source, copied = text + start if replacement == NONE else replacements + replacement, 0
        while (copied < end - start) if replacement == NONE else (source[copied] != 0):
            if written < capacity:
                output[written] = source[copied]
            written, copied = written + 1, copied + 1
        start = end
    size[0] = written
