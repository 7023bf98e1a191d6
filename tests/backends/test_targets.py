import os
import re
import subprocess
import sys

import numpy as np
import pytest

import armlet
from armlet import Network, Options, Quantization, TensorInfo, ops
from armlet.backends.neon import detection, report, targets
from armlet.backends.neon.compiler import codegen
from armlet.backends.neon.detection import Host
from armlet.backends.neon.targets import TARGETS, find_target

HASWELL = "popcnt movbe abm avx avx2 fma f16c bmi1 bmi2"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


def convolution(dtype, groups=1, window=1):
    net, rng = Network(), np.random.default_rng(0)
    quantization = None if dtype == "float32" else Quantization(0.1, 3)
    x = net.input("x", (1, 20, 20, 256), dtype, quantization)
    values = rng.integers(0, 256, (256, window, window, 256 // groups)).astype(
        "float32" if dtype == "float32" else dtype
    )
    weights = net.constant(values, quantization=quantization and Quantization(0.01, 0 if dtype == "int8" else 140))
    net.output("y", net.layer(ops.Conv(groups=groups), x, weights, like=TensorInfo((), dtype, quantization)))
    return net


def inner_loop(net, target, instruction):
    """The block of the assembly that has the most of an instruction."""
    text = "\n".join(code for _, code in report.assembly(net, target))
    return max(re.split(r"\n\S+:|\n\tb\.\w+", text), key=lambda block: block.count(f"\t{instruction}"))


@pytest.mark.parametrize(
    ("core", "dtype", "instruction"),
    [
        ("cortex-a53", "float32", r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\["),
        ("cortex-a53", "int8", r"s(mull|mlal2|adalp)\t"),
        ("cortex-a72", "int8", r"s(mull|mlal2|adalp)\t"),
        ("cortex-a76", "float32", r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\["),
        ("cortex-a76", "int8", r"sdot\tv\d+\.4s, v\d+\.16b, v\d+\.4b\["),
        ("cortex-a76", "uint8", r"sdot\tv\d+\.4s, v\d+\.16b, v\d+\.4b\["),
        ("neoverse-n2", "int8", r"smmla\t"),
    ],
)
def test_arm_inner_loops_mostly_multiply_and_never_spill(core, dtype, instruction):
    block = inner_loop(convolution(dtype), core, "smull" if "mull" in instruction else instruction[:4])
    products = len(re.findall(instruction, block))
    assert products >= 32
    assert products >= 0.6 * len(re.findall(r"^\t[a-z]", block, re.MULTILINE))
    assert "[sp" not in block


@pytest.mark.parametrize(("dtype", "instruction"), [("float32", "fmla"), ("int8", "sdot")])
def test_a_cortex_a55_loads_its_operands_in_halves(dtype, instruction):
    block = inner_loop(convolution(dtype), "cortex-a55", instruction)
    assert len(re.findall(r"\tldu?[rp]\tq", block)) == 1  # the first weights, which nothing could hide
    assert len(re.findall(r"\tmov\tv\d+\.d\[1\], x", block)) >= 7
    assert "[sp" not in block


@pytest.mark.parametrize(("core", "prefetches"), [("cortex-a53", True), ("cortex-a55", True), ("cortex-a76", False)])
def test_only_in_order_cores_prefetch_the_next_weights(core, prefetches):
    assert ("pldl1keep" in inner_loop(convolution("float32"), core, "fmla")) == prefetches


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_depthwise_uses_the_dot_product(dtype):
    assert "\tsdot" in inner_loop(convolution(dtype, groups=256, window=3), "cortex-a76", "sdot")


@pytest.mark.parametrize(("core", "absent"), [("cortex-a53", "sdot|udot|smmla"), ("cortex-a76", "smmla|usdot")])
def test_a_core_gets_no_instruction_that_it_lacks(core, absent):
    assert not any(re.search(absent, code) for _, code in report.assembly(convolution("int8"), core))


@pytest.mark.parametrize(
    ("arch", "flags", "name"),
    [
        ("aarch64", "fp asimd crc32", "neon"),
        ("aarch64", "fp asimd asimddp", "neon-dotprod"),
        ("aarch64", "fp asimd asimddp i8mm sve2", "neon-i8mm"),
        ("x86_64", "sse2 avx", "portable"),
        ("x86_64", HASWELL.replace("abm", ""), "portable"),
        ("x86_64", SKYLAKE, "avx2"),
        ("x86_64", f"{HASWELL} avx_vnni", "avx2-vnni"),
        ("x86_64", f"{SKYLAKE} avx512_vnni", "avx512-vnni"),
        ("riscv64", "", "portable"),
    ],
)
def test_flags_choose_the_target(monkeypatch, arch, flags, name):
    monkeypatch.setattr(detection, "HOST_ARCH", arch)
    monkeypatch.setattr("armlet.backends.neon.targets.HOST_ARCH", arch)
    assert Host("cpu", frozenset(flags.split())).target.name == name


def test_a_32_bit_python_on_a_64_bit_kernel_gets_no_native_code():
    script = """if True:
        import sys, numpy, armlet
        sys.maxsize = 2**31 - 1
        net = armlet.Network()
        net.output("y", net.relu(net.input("x", [2])))
        model = armlet.load(net)
        print(model.run(numpy.float32([-1, 2]))["y"], [(x.backend, x.declined) for x in model.placement])
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "[0. 2.] [('ref', {'neon': 'it needs a 64-bit Python, on Arm or x86'})]"


def test_registers_that_the_system_does_not_save_are_not_used(monkeypatch):
    monkeypatch.setattr(detection, "HOST_ARCH", "x86_64")
    monkeypatch.setattr("cpuinfo.get_cpu_info", lambda: {"flags": ["sse2", "avx2", "avx512_vnni"]})
    monkeypatch.setattr(np._core._multiarray_umath, "__cpu_features__", {"AVX2": False, "AVX512VNNI": False})
    assert detection._probe()[1] == ["sse2"]


@pytest.mark.aarch64
def test_this_core_is_detected():
    emulated = {"cortex-a53": "neon", "cortex-a76": "neon-dotprod", "neoverse-n2": "neon-i8mm"}
    target = detection.host().target
    assert detection.host().runs(target)
    assert target.name == emulated.get(os.environ.get("QEMU_CPU"), target.name)


def test_another_cpu_is_probed_again(monkeypatch, tmp_path):
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path))
    answers = iter([("pi 5", ["asimddp"]), ("pi 4", [])])
    monkeypatch.setattr(detection, "_probe", lambda: next(answers))
    seen = []
    for identity in ("a76", "a76", "a72"):
        monkeypatch.setattr(detection, "_identity", lambda identity=identity: identity)
        seen.append(detection.host.__wrapped__().cpu)
    assert seen == ["pi 5", "pi 5", "pi 4"]


def test_targets_go_by_core_or_board(monkeypatch):
    assert find_target("Raspberry Pi 5") == find_target("cortex-a76") != find_target("rk3566")
    assert find_target("Raspberry Pi 5").name == find_target("rk3566").name == "neon-dotprod"
    assert find_target("i.MX 8M").name == "neon"
    monkeypatch.setenv("ARMLET_TARGET", "portable")
    assert detection.chosen_target(Options()).name == "portable"
    with pytest.raises(armlet.OptionError, match=r"'z80'.*raspberry-pi-4"):
        find_target("z80")


def test_a_foreign_target_is_refused_not_run():
    foreign = next(name for name, target in TARGETS.items() if not detection.host().runs(target))
    with pytest.raises(armlet.OptionError, match=foreign):
        armlet.load(convolution("float32"), target=foreign).run(np.zeros((1, 20, 20, 256), np.float32))


def listing(*parts):
    core = "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU variant\t: 0x2\nCPU part\t: {:#x}\n\n"
    return "".join(core.format(number, part) for number, part in enumerate(parts))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (listing(*[0xD05] * 4, *[0xD0B] * 4), "4x Cortex-A76 + 4x Cortex-A55"),
        (listing(*[0xD03] * 4, 0xD08, 0xD08), "2x Cortex-A72 + 4x Cortex-A53"),
        (listing(0xD08, 0xD08), "Cortex-A72"),
        (listing(0xD05, 0xFFF), "probed"),
    ],
    ids=["rk3588", "rk3399", "pi 4", "unknown"],
)
def test_every_kind_of_core_is_named(monkeypatch, tmp_path, text, name):
    (tmp_path / "cpuinfo").write_text(text)
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(detection, "HOST_ARCH", "aarch64")
    monkeypatch.setattr(detection, "_CPU_LISTING", tmp_path / "cpuinfo")
    monkeypatch.setattr(detection, "_probe", lambda: ("probed", []))
    assert detection.host.__wrapped__().cpu == name


def describe_cpu(folder, part, caches):
    files = {"regs/identification/midr_el1": f"{0x410F0001 | part << 4:#018x}"}
    for i, cache in enumerate(caches):
        names = (f"cache/index{i}/{name}" for name in ("level", "type", "size", "shared_cpu_map"))
        files |= dict(zip(names, cache.split(), strict=True))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("caches", "sizes"),
    [
        (["1 Data 64K 06", "1 Instruction 48K 02", "2 Unified 2048K 00000000,00000006"], (32 << 10, 1 << 20)),
        (["2 Unified 512K 0f"], (32 << 10, 256 << 10)),
        (["2 Unified unknown 02"], (32 << 10, 256 << 10)),
        ([], (32 << 10, 256 << 10)),
    ],
)
def test_code_is_tuned_for_the_fastest_core_and_its_share_of_the_caches(monkeypatch, tmp_path, caches, sizes):
    (tmp_path / "cpuinfo").write_text(listing(0xD03, 0xD08))
    describe_cpu(tmp_path / "cpu0", 0xD03, ["1 Data 16K 01", "2 Unified 4096K 01"])
    describe_cpu(tmp_path / "cpu1", 0xD08, caches)
    monkeypatch.setattr(sys, "platform", "linux")
    for module in (targets, detection):
        monkeypatch.setattr(module, "HOST_ARCH", "aarch64")
    monkeypatch.setattr(detection, "_CPU_LISTING", tmp_path / "cpuinfo")
    monkeypatch.setattr(detection, "_CPU_FOLDERS", tmp_path)
    target = detection.host.__wrapped__().target
    assert (target.name, target.cpu, target.l1_bytes, target.l2_bytes) == ("neon", "cortex-a72", *sizes)


def test_a_core_runs_code_that_was_tuned_for_another(monkeypatch):
    for module in (targets, detection):
        monkeypatch.setattr(module, "HOST_ARCH", "aarch64")
    monkeypatch.setattr("armlet.backends.neon.backend.host", lambda: Host("pi 4", frozenset(), "cortex-a72"))
    neon, boards = armlet.get_backend("neon"), ("raspberry-pi-3", "raspberry-pi-4", "raspberry-pi-5")
    fingerprints = [neon.fingerprint(Options(target=board)) for board in boards]
    assert len(set(fingerprints)) == 3
    assert [*map(neon.can_run, fingerprints)] == [True, True, False]


def test_a_core_whose_instructions_are_hidden_is_not_scheduled_for(monkeypatch):
    for module in (targets, detection):
        monkeypatch.setattr(module, "HOST_ARCH", "aarch64")
    assert Host("pi 5", frozenset({"asimd"}), "cortex-a76").target == TARGETS["neon"]


def test_without_a_listing_the_cpu_is_probed_each_time(monkeypatch, tmp_path):
    monkeypatch.setenv("ARMLET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(detection, "_CPU_LISTING", tmp_path / "missing")
    monkeypatch.setattr(detection, "_probe", iter([("pi 5", ["asimddp"]), ("pi 4", [])]).__next__)
    assert [detection.host.__wrapped__().cpu for _ in range(2)] == ["pi 5", "pi 4"]


def test_windows_is_told_what_to_use():
    script = "import sys; sys.platform = 'win32'; import armlet"
    assert "inside WSL" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_a_mac_keeps_its_reserved_register_and_does_not_run_a_boards_code(monkeypatch):
    for module in (targets, detection):
        monkeypatch.setattr(module, "HOST_ARCH", "aarch64")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(TARGETS, "neon-dotprod", TARGETS["neon-dotprod"]._replace(wanted_system="darwin"))
    mac, own, board = Host("M1", frozenset({"asimddp"})), find_target("neon-dotprod"), find_target("raspberry-pi-5")
    loads = "".join(f"%x{i} = load volatile i64, ptr %p\n" for i in range(28))
    stores = "".join(f"store volatile i64 %x{i}, ptr %p\n" for i in range(28))
    crowded = f"define void @f(ptr %p) {{ {loads} {stores} ret void }}"
    texts = [codegen._machine.__wrapped__(x).emit_assembly(codegen.llvm.parse_assembly(crowded)) for x in (own, board)]
    assert ["x18" in text for text in texts] == [False, True]
    assert (mac.runs(own), mac.runs(board), board.system) == (True, False, "linux")
