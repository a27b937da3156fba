import sys

from bench import kernel_speed
from bench.kernel_speed import Attention


def test_attention_counts_each_query_with_the_keys_up_to_its_own():
    work = Attention(tokens=3, depth=10, sequences=2, heads=4, kv_heads=2, size=32)
    assert work.operations == 2 * (11 + 12 + 13) * 4 * 32 * 2 * 2
    assert work.cache_bytes("Q8_0") == 2 * 13 * 2 * 34 * 2


def test_the_tables_have_a_figure_for_each_format_and_size(monkeypatch, capsys):
    heads = {"heads": 4, "kv_heads": 2, "size": 16}
    works = {"Few": Attention(1, 30, sequences=5, **heads), "Many": Attention(20, 7, **heads)}
    monkeypatch.setattr(kernel_speed, "ATTENTIONS", works)
    monkeypatch.setattr("gpullm.backends.cpu.probes.uncached_bytes", lambda: 1 << 16)
    flags = "--formats Q8_0 --caches F16 --tokens 1 20 --rows 96 --columns 64 --rounds 1"
    monkeypatch.setattr(sys, "argv", ["kernel_speed", *flags.split()])
    kernel_speed.main()
    _, matmuls, attention = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert matmuls[0] == "| Format | Mat-vec, GB/s | 20 tokens, GOP/s |"
    assert attention[0] == "| Cache | Few, GB/s | Many, GOP/s |"
    assert [(row.split()[1], row.count("%")) for row in (*matmuls[2:], *attention[2:])] == [("Q8_0", 2), ("F16", 2)]


def test_a_mat_vec_reads_more_than_the_caches_hold(monkeypatch):
    monkeypatch.setattr("gpullm.backends.cpu.probes.uncached_bytes", lambda: 10_000)
    monkeypatch.setattr(kernel_speed, "_timer", lambda outputs, inputs, placement: outputs)
    matmuls = kernel_speed.Matmuls(kernel_speed.open_backend("cpu", threads=1), "Q4_0", 32, 64).timer(1)
    assert len({matmul.owner.inputs[0] for matmul in matmuls}) == 9  # of 1,152 bytes
