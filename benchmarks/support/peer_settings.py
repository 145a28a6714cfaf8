"""The settings of the C library and of MKL under which the peers are fastest."""

import subprocess
from pathlib import Path


def at_its_fastest(folder: Path) -> list[str]:
    """Returns a prefix for a peer's command that makes it fastest. It compiles a small library into `folder`.

    The peer gets huge pages, a heap that is never given back, and the fastest matrix products of MKL, which
    otherwise uses them only on Intel processors.
    """
    source, library = "int mkl_serv_intel_cpu_true(void) { return 1; }", folder / "any_vendor.so"
    if not library.exists():
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True
        )
    heap = ("hugetlb=1", f"mmap_threshold={32 << 20}", f"trim_threshold={1 << 30}")
    tunables = ":".join(f"glibc.malloc.{each}" for each in heap)
    return ["env", f"LD_PRELOAD={library}", f"GLIBC_TUNABLES={tunables}"]
