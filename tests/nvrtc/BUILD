load("//tools:rules.bzl", "COPTS")

filegroup(
    name = "linkable",
    srcs = ["//sparse:attention_cuda_objects"],
    output_group = "linkable",
    tags = ["manual"],
)

# It needs a build with CUDA, but no GPU.
cc_test(
    name = "nvrtc_test",
    size = "medium",
    srcs = [
        "link_test.cc",
        "nvrtc_test.cc",
    ],
    copts = COPTS,
    data = [":linkable"],
    tags = ["manual"],
    deps = [
        "//:lacuna",
        "//ops:cuda_headers",
        "//tests:support",
    ],
)
