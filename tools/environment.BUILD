package(default_visibility = ["//visibility:public"])

filegroup(
    name = "all_libraries",
    srcs = glob(["lib/*.so*"]),
)

# The compiler's own runtime, so that a program with OpenMP shares one pool of threads with Lacuna.
cc_library(
    name = "openmp",
    linkopts = ["-fopenmp"],
)

# GoogleTest and Google Benchmark were built against a newer libstdc++ than the system may have.
[
    cc_library(
        name = name,
        srcs = glob(libraries),
        hdrs = glob(["include/%s/**" % folder for folder in folders]),
        includes = ["include"],
    )
    for name, folders, libraries in [
        (
            "benchmark",
            ["benchmark"],
            [
                "lib/libbenchmark*",
                "lib/libstdc++*",
            ],
        ),
        (
            "cli11",
            ["CLI"],
            [],
        ),
        (
            "cute",
            [
                "cute",
                "cutlass",
            ],
            [],
        ),
        (
            "dlpack",
            ["dlpack"],
            [],
        ),
        (
            "gtest",
            [
                "gmock",
                "gtest",
            ],
            [
                "lib/libgmock*",
                "lib/libgtest*",
                "lib/libstdc++*",
            ],
        ),
        (
            "highway",
            ["hwy"],
            [],
        ),
        (
            "json",
            ["nlohmann"],
            [],
        ),
    ]
]

cc_library(
    name = "zlib",
    srcs = ["lib/libz.a"],
    hdrs = [
        "include/zconf.h",
        "include/zlib.h",
    ],
    includes = ["include"],
)

cc_library(
    name = "png",
    srcs = ["lib/libpng16.a"],
    hdrs = glob(["include/png*.h"]),
    includes = ["include"],
    deps = [":zlib"],
)

cc_library(
    name = "oniguruma",
    srcs = ["lib/libonig.a"],
    hdrs = ["include/oniguruma.h"],
    includes = ["include"],
)
