load("//tools:rules.bzl", "COPTS")

# Part of //tests:all_tests in a build with CUDA.
cc_library(
    name = "guest",
    testonly = True,
    srcs = ["guest_test.cc"],
    copts = COPTS,
    tags = ["manual"],
    visibility = ["//tests:__pkg__"],
    deps = [
        "//tests:support",
        "@lacuna_cuda//:runtime",
    ],
    alwayslink = True,
)

# It needs a build with CUDA, but no GPU. Its own definitions of CUDA's functions come first, and so win.
cc_test(
    name = "mock_runtime_test",
    size = "small",
    srcs = ["mock_runtime_test.cc"],
    copts = COPTS,
    linkopts = ["-Wl,--allow-multiple-definition"],
    tags = ["manual"],
    deps = [
        "//:lacuna",
        "//tests:support",
        "@lacuna_cuda//:runtime",
    ],
)
