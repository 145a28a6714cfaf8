"""The settings of the C library and of MKL under which the peers are fastest."""

import subprocess
from pathlib import Path


def at_its_fastest(folder: Path) -> list[str]:
    """To put before a peer's command. It compiles a small library into the folder.

    It gives huge pages, a heap that is never given back, and MKL's best products, which it keeps for Intel.
    """
    source, library = "int mkl_serv_intel_cpu_true(void) { return 1; }", folder / "any_vendor.so"
    if not library.exists():
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True
        )
    heap = ("hugetlb=1", f"mmap_threshold={32 << 20}", f"trim_threshold={1 << 30}")
    tunables = ":".join(f"glibc.malloc.{each}" for each in heap)
    return ["env", f"LD_PRELOAD={library}", f"GLIBC_TUNABLES={tunables}"]
