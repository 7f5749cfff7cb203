load("//tools:rules.bzl", "COPTS", "lacuna_library", "lacuna_program")

# What char_lm learns from when it is given no file: this project's own manual and sources.
genrule(
    name = "own_text",
    srcs = [
        "//:README.md",
        "//docs:pages",
        "//engine:sources",
        "//observers:sources",
        "//nn:sources",
        "//ops:sources",
        "//sparse:sources",
        "//tensor:sources",
    ],
    outs = ["own_text.cc"],
    cmd = r"""(
      echo '#include <string_view>'
      echo 'namespace char_lm { std::string_view own_text() { return'
      cat $(SRCS) | od -An -v -to1 -w64 | sed 's/ /\\/g; s/.*/"&"/'
      echo '; } }'
    ) > $@""",
)

cc_library(
    name = "command_line",
    srcs = ["common/command_line.cc"],
    hdrs = [
        "common/command_line.h",
        "common/files.h",
        "common/language_model.h",
        "common/progress.h",
        "common/settings.h",
        "common/text_file.h",
    ],
    copts = COPTS + ["-O1"],
    defines = ["CLI11_COMPILE"],
    deps = ["@lacuna_env//:cli11"],
)

cc_library(
    name = "pictures",
    srcs = ["common/pictures.cc"],
    hdrs = ["common/pictures.h"],
    copts = COPTS,
    deps = [
        ":command_line",
        "//:headers",
        "@lacuna_env//:png",
    ],
)

cc_library(
    name = "pretrained",
    srcs = [
        "common/expression.cc",
        "common/model_folder.cc",
        "common/tokenizer.cc",
        "common/tokenizer_files.cc",
    ],
    hdrs = [
        "common/expression.h",
        "common/fine_tuning.h",
        "common/json_fields.h",
        "common/json_file.h",
        "common/model_folder.h",
        "common/tokenizer.h",
    ],
    copts = COPTS,
    deps = [
        ":command_line",
        "//:headers",
        "@lacuna_env//:json",
        "@lacuna_env//:oniguruma",
    ],
)

# For the test that the gradient checks pass them.
cc_library(
    name = "models",
    hdrs = glob(["*/*.h"]),
    visibility = ["//tests:__pkg__"],
)

# All of char_lm but its main(), which distributed_lm shares.
lacuna_library(
    name = "char_lm_parts",
    srcs = glob(
        ["char_lm/*.cc"],
        exclude = ["char_lm/main.cc"],
    ) + [":own_text"],
    hdrs = glob(["char_lm/*.h"]),
    deps = [
        ":command_line",
        "//:headers",
    ],
)

lacuna_program(
    name = "char_lm",
    srcs = ["char_lm/main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [":char_lm_parts"],
)

lacuna_program(
    name = "distributed_lm",
    srcs = glob(["distributed_lm/*"]),
    tags = ["manual"],  # It needs MPI.
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":char_lm_parts",
        "//distributed:code",
    ],
)

[
    lacuna_program(
        name = name,
        srcs = glob([
            name + "/*.cc",
            name + "/*.h",
        ]),
        visibility = ["//tests:__pkg__"],
        deps = [":command_line"] + libraries,
    )
    for name, libraries in [
        (
            "finetune_gpt2",
            [":pretrained"],
        ),
        ("graph_attention", []),
        ("long_context", []),
        (
            "llama",
            [":pretrained"],
        ),
        (
            "pretrain",
            ["@lacuna_sentencepiece//:sentencepiece"],
        ),
        (
            "protein_contacts",
            [":pictures"],
        ),
        (
            "stereo_matching",
            [":pictures"],
        ),
    ]
]
