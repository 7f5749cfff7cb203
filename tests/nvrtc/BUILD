load("//tools:rules.bzl", "COPTS")

# It needs a build with CUDA, but no GPU.
cc_test(
    name = "nvrtc_test",
    size = "medium",
    srcs = ["nvrtc_test.cc"],
    copts = COPTS,
    tags = ["manual"],
    deps = [
        "//:lacuna",
        "//ops:cuda_headers",
        "//tests:support",
    ],
)
