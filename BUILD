load("//tools:rules.bzl", "COPTS")

FOLDERS = [
    "engine",
    "inspect",
    "io",
    "nn",
    "observers",
    "ops",
    "sparse",
    "tensor",
]

exports_files(["README.md"])

cc_library(
    name = "headers",
    hdrs = ["lacuna.h"],
    include_prefix = "lacuna",
    visibility = ["//:__subpackages__"],
    deps = ["//%s:headers" % folder for folder in FOLDERS],
)

genrule(
    name = "absent_kernels",
    srcs = ["//%s:sources" % folder for folder in FOLDERS],
    outs = ["absent_kernels.cc"],
    cmd = "$(location //tools:absent_kernels.sh) $(SRCS) >$@",
    tools = ["//tools:absent_kernels.sh"],
)

cc_library(
    name = "lacuna",
    srcs = select({
        "//tools:cuda": [],
        "//conditions:default": [":absent_kernels"],
    }),
    copts = COPTS,
    linkstatic = True,
    visibility = ["//visibility:public"],
    deps = [":headers"] + ["//%s:%s" % (folder, part) for folder in FOLDERS for part in (folder, "gpu")],
    alwayslink = True,
)

cc_binary(
    name = "liblacuna.so",
    additional_linker_inputs = ["//tools:exports.map"],
    linkopts = [
        "-Wl,-soname,liblacuna.so",
        "-Wl,-z,defs",
        "-Wl,--version-script=$(location //tools:exports.map)",
    ],
    linkshared = True,
    deps = [":lacuna"],
)

cc_library(
    name = "shared",
    srcs = [":liblacuna.so"],
    linkopts = ["-Wl,--allow-shlib-undefined"],
    visibility = ["//:__subpackages__"],
)

filegroup(
    name = "public_headers",
    srcs = ["lacuna.h"] + ["//%s:public_headers" % folder for folder in FOLDERS],
)

# ./bazelw run //:install -- DIR
# ./bazelw run //:install -- --archive FILE.tar.gz
sh_binary(
    name = "install",
    srcs = ["//tools:install.sh"],
    data = [
        "LICENSE",
        ":liblacuna.so",
        ":public_headers",
        "//tools:package",
    ],
)

# ./bazelw run --config=cuda //:bundle -- FILE.tar.xz
sh_binary(
    name = "bundle",
    testonly = True,
    srcs = ["//tools:bundle.sh"],
    data = [
        ":liblacuna.so",
        "//benchmarks:benchmarks.bundled",
        "//benchmarks:scripts",
        "//benchmarks/models:models.bundled",
        "//benchmarks/ops:ops.bundled",
        "//examples:char_lm.bundled",
        "//examples:finetune_gpt2.bundled",
        "//examples:graph_attention.bundled",
        "//examples:llama.bundled",
        "//examples:long_context.bundled",
        "//examples:pretrain.bundled",
        "//examples:protein_contacts.bundled",
        "//examples:stereo_matching.bundled",
        "//tests:all_tests.bundled",
        "@lacuna_env//:all_libraries",
        "@lacuna_sentencepiece//:libraries",
    ],
)
