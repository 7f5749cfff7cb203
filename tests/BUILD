load("//tools:rules.bzl", "COPTS", "lacuna_program")

# Tests spend their time in the library, and compile faster with less optimisation.
TEST_COPTS = COPTS + ["-O1"]

AREAS = {source.split("/")[1].removesuffix("_test.cc"): source for source in glob(["*/*_test.cc"])}

STORED_FILES = glob([
    "data/fuzz/**",
    "data/muon/*",
    "data/version*/*",
])

exports_files(["support/example.sh"])

cc_library(
    name = "checks",
    testonly = True,
    srcs = ["support/checks.cc"],
    hdrs = ["support/checks.h"],
    copts = TEST_COPTS,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:headers",
        "@lacuna_env//:gtest",
    ],
)

cc_library(
    name = "support",
    testonly = True,
    srcs = glob(
        ["support/*.cc"],
        exclude = ["support/checks.cc"],
    ),
    hdrs = glob(["support/*.h"]) + ["fuzz/readers.h"],
    copts = TEST_COPTS,
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":checks",
        "//:headers",
        "@lacuna_env//:dlpack",
        "@lacuna_env//:gtest",
    ],
    alwayslink = True,
)

[
    cc_library(
        name = area,
        testonly = True,
        srcs = [AREAS[area]],
        copts = TEST_COPTS,
        deps = [":support"] + (["//examples:models"] if area == "example_models" else []),
        alwayslink = True,
    )
    for area in AREAS
]

# One binary, so that it links once and travels to a GPU host as one file. Pick tests with --test_filter.
lacuna_program(
    name = "all_tests",
    size = "large",
    data = STORED_FILES,
    is_test = True,
    deps = [":" + area for area in AREAS] + select({
        "//tools:cuda": ["//tests/cuda:guest"],
        "//conditions:default": [],
    }),
)

# What .ci/run has the time to sanitize: the owners of memory, the parsers, and a first file of each other subject.
cc_test(
    name = "core_tests",
    size = "large",
    data = STORED_FILES,
    tags = ["manual"],
    deps = ["//:lacuna"] + [
        ":" + area
        for area, source in AREAS.items()
        if source.split("/")[0] in ("tensor", "engine", "io") or area in ("ops", "fuse", "pattern", "sparse", "attention", "nn")
    ],
)

# One file's tests alone, which build sooner. ThreadSanitizer runs threads_test.
[
    cc_test(
        name = area + "_test",
        size = "large",
        data = STORED_FILES,
        tags = ["manual"],
        deps = [
            ":" + area,
            "//:lacuna",
        ],
    )
    for area in AREAS
]

[
    sh_test(
        name = example + "_test",
        size = "large",
        srcs = ["examples/%s_test.sh" % example],
        args = ["$(location //examples:%s)" % example],
        data = [
            "support/example.sh",
            "//examples:" + example,
        ] + glob(["data/%s/*" % example]),
    )
    for example in [
        "char_lm",
        "finetune_gpt2",
        "graph_attention",
        "llama",
        "long_context",
        "pretrain",
        "protein_contacts",
        "stereo_matching",
    ]
]

sh_test(
    name = "every_op_test",
    size = "small",
    srcs = ["ops/every_op_test.sh"],
    data = glob(["*/*_cases_test.cc"]) + [
        "ops/special_values_test.cc",
        "//ops:public_headers",
        "//sparse:public_headers",
    ],
)

sh_test(
    name = "cuda_serves_test",
    size = "small",
    srcs = ["package/cuda_serves_test.sh"],
    data = ["//tools:cuda_serves.sh"],
)

sh_test(
    name = "lessons_test",
    srcs = ["examples/lessons_test.sh"],
    data = ["//examples/lessons"],
)
