#!/usr/bin/env python3
"""Usage: tests/package/manual.py PACKAGE LIBRARIES [--update] [PAGE...]

Compiles and runs the C++ in the README and the manual against an installed package; LIBRARIES has GoogleTest.

A block with a main() is a program, and so is one that a page's CMake block builds, just as both are printed.
The other blocks of a page make one more: definitions go before main(), and statements go inside it,
where each block sees the variables of those before. Each block is line 1 on of "main.cc".
A text block straight after one must be what it prints, and a picture that it saves must be the one in docs/pictures.
--update rewrites both. A program that includes the distributed library runs on two ranks.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = re.compile(r"^```(cpp|cuda)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
CMAKE = re.compile(r"^```cmake\n(.*?)^```\n", re.M | re.S)
DEFINITION = re.compile(r"(//.*\n)*(#include|struct |TEST\(|Tensor \w+\(.*\) \{)")
MARK = "\x1e"


def compose(blocks):
    definitions, statements = "", ""
    for code in (block[2] for block in blocks):
        is_definition = DEFINITION.match(code)
        definitions += f'#line 1 "main.cc"\n{code}' if is_definition else ""
        statements += f"{{ std::cout << char({ord(MARK)});\n" + ("" if is_definition else f'#line 1 "main.cc"\n{code}')
    tests = f"std::cout << char({ord(MARK)}); testing::InitGoogleTest(); return RUN_ALL_TESTS();"
    return (
        f"#include <lacuna/lacuna.h>\n#include <iostream>\nusing namespace lacuna;\n{definitions}\n"
        f"int main() {{ {statements} {'}' * len(blocks)} {tests if 'TEST(' in definitions else ''} }}\n"
    )


def run(source, language, work):
    name = "main.cu" if language == "cuda" else "main.cc"
    (work / name).write_text(source)
    compiler = ["nvcc", "-arch=sm_80"] if language == "cuda" else ["c++", "-Wall", "-Wno-unused", "-Werror"]
    flags = ["-std=c++20", f"-I{PACKAGE}/include", f"-L{PACKAGE}/lib", "-llacuna"]
    folders = [f"{PACKAGE}/lib"]
    if "TEST(" in source:
        flags += ["-isystem", f"{LIBRARIES}/include", f"-L{LIBRARIES}/lib", "-lgmock", "-lgtest"]
        folders.append(f"{LIBRARIES}/lib")
    command = ["./a.out"]
    if "<lacuna/distributed/" in source:
        flags.append("-llacuna_distributed")
        mpi = subprocess.check_output(["tools/environment.sh", "mpi"], text=True).strip()
        options = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm"
        command = [f"{mpi}/bin/mpirun", *options.split(), "-x", "OMP_NUM_THREADS=1", "-n", "2", *command]
    subprocess.run([*compiler, name, *flags, "-Xlinker", f"-rpath={':'.join(folders)}"], cwd=work, check=True)
    result = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def run_with_cmake(source, lists, work):
    target, name = re.search(r"add_executable\((\S+) (\S+)\)", lists).groups()
    (work / name).write_text(source)
    (work / "CMakeLists.txt").write_text(lists)
    configure = ["cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={PACKAGE};{LIBRARIES}"]
    # This GoogleTest needs the libstdc++ beside it.
    configure.append(f"-DCMAKE_EXE_LINKER_FLAGS=-L{LIBRARIES}/lib -Wl,-rpath,{LIBRARIES}/lib")
    for command in (configure, ["cmake", "--build", "build"], [f"build/{target}"]):
        result = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, text=True)
        assert result.returncode == 0, result.stdout
    return result.stdout


def check(page):
    text = page.read_text()
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"```(cpp|cuda|c\+\+)", text)), f"{page} has a block that is indented"
    lists = CMAKE.search(text)
    tests = [block for block in blocks if lists and "TEST(" in block[2]]
    programs = [block for block in blocks if "int main(" in block[2]]
    parts = [block for block in blocks if block not in tests + programs]
    faults = []
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        outputs = [(block, run(block[2], block[1], work)) for block in programs]
        outputs += [(block, run_with_cmake(block[2], lists[1], work)) for block in tests]
        outputs += zip(parts, run(compose(parts), "cpp", work).split(MARK)[1:], strict=False) if parts else []
        for block, output in sorted(outputs, key=lambda pair: -pair[0].start()):
            if block[3] is not None and block[3] != output:
                faults.append(f"{page} shows\n{block[3]}but its code prints\n{output}")
                text = text[: block.start(3)] + output + text[block.end(3) :]
        for picture in work.glob("*.svg"):
            shown = Path("docs/pictures", picture.name)
            if shown.exists() and shown.read_bytes() != picture.read_bytes():
                faults.append(f"{shown} is not what {page} draws")
                if UPDATE:
                    shutil.copy(picture, shown)
    if UPDATE:
        page.write_text(text)
    return len(blocks), faults


PACKAGE, LIBRARIES, *PAGES = (os.path.abspath(word) for word in sys.argv[1:] if word != "--update")
UPDATE = "--update" in sys.argv
with ThreadPoolExecutor(os.cpu_count()) as pool:
    results = list(pool.map(check, map(Path, PAGES) if PAGES else [Path("README.md"), *Path("docs").glob("*.md")]))
all_faults = [fault for _, faults in results for fault in faults]
print(*all_faults, f"{sum(count for count, _ in results)} snippets ran", sep="\n")
sys.exit(bool(all_faults) and not UPDATE)
