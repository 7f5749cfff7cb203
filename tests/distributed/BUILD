load("//tools:rules.bzl", "COPTS", "lacuna_program")

# These need MPI, so //... leaves them out. Run them with: ./bazelw test //tests/distributed
test_suite(
    name = "distributed",
    tags = ["manual"],
    tests = [
        ":distributed_lm_test",
        ":faults_test",
        ":ranks_test",
    ],
)

lacuna_program(
    name = "unit_tests",
    testonly = True,
    srcs = glob(["*_test.cc"]) + [
        "main.cc",
        "ranks.h",
    ],
    copts = COPTS + ["-O0"],
    data = glob(["data/*"]),
    tags = ["manual"],
    deps = [
        "//distributed:code",
        "//tests:checks",
    ],
)

lacuna_program(
    name = "faulty",
    srcs = ["faulty.cc"],
    tags = ["manual"],
    deps = ["//distributed:code"],
)

# It needs the CUDA toolkit, so the suite above leaves it out. Its own definitions come first, and so win.
cc_binary(
    name = "nccl_mock",
    testonly = True,
    srcs = ["nccl_mock.cc"],
    copts = COPTS,
    linkopts = ["-Wl,--allow-multiple-definition"],
    tags = ["manual"],
    deps = [
        "//distributed",
        "//distributed:nccl",
        "//tests:checks",
    ],
)

[
    sh_test(
        name = name,
        srcs = [name + ".sh"],
        args = ["$(location %s)" % program for program in programs],
        data = programs + [
            "launch.sh",
            "//tests:support/example.sh",
            "@lacuna_mpi//:mpirun",
        ],
        # Ranks spin while they wait, so two jobs at once would slow each other badly.
        tags = [
            "exclusive",
            "manual",
        ],
    )
    for name, programs in [
        (
            "ranks_test",
            [":unit_tests"],
        ),
        (
            "faults_test",
            [":faulty"],
        ),
        (
            "nccl_mock_test",
            [":nccl_mock"],
        ),
        (
            "distributed_lm_test",
            [
                "//examples:distributed_lm",
                "//examples:char_lm",
            ],
        ),
    ]
]
