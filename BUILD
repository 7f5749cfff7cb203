FOLDERS = [
    "engine",
    "inspect",
    "io",
    "nn",
    "ops",
    "sparse",
    "tensor",
]

exports_files(["README.md"])

cc_library(
    name = "lacuna",
    hdrs = ["lacuna.h"],
    include_prefix = "lacuna",
    visibility = ["//visibility:public"],
    deps = ["//%s:%s" % (folder, part) for folder in FOLDERS for part in (folder, "gpu")],
)

cc_binary(
    name = "liblacuna.so",
    linkopts = [
        "-Wl,-soname,liblacuna.so",
        "-Wl,-z,defs",
        "-Wl,--exclude-libs,libcudart_static.a",
        # An RPATH, unlike a RUNPATH, also serves the libraries that these load in turn.
        "-Wl,--disable-new-dtags,-rpath,$$ORIGIN/lacuna",
    ],
    linkshared = True,
    deps = [":lacuna"],
)

filegroup(
    name = "public_headers",
    srcs = ["lacuna.h"] + ["//%s:public_headers" % folder for folder in FOLDERS],
)

# ./bazelw run //:install -- DIR
sh_binary(
    name = "install",
    srcs = ["//tools:install.sh"],
    data = [
        "LICENSE",
        ":liblacuna.so",
        ":public_headers",
        "//tools:copy_libraries.sh",
        "//tools:package",
        "@lacuna_env//:runtime",
    ],
)

# ./bazelw run --config=cuda //:bundle -- FILE.tar.gz
sh_binary(
    name = "bundle",
    testonly = True,
    srcs = ["//tools:bundle.sh"],
    data = [
        "//benchmarks",
        "//benchmarks:scripts",
        "//examples:char_lm",
        "//examples:finetune_gpt2",
        "//examples:graph_attention",
        "//examples:protein_contacts",
        "//examples:stereo_matching",
        "//tests:all_tests",
        "//tools:copy_libraries.sh",
        "@lacuna_env//:all_libraries",
    ],
)
