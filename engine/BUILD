load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "engine",
    copts = ["-fno-semantic-interposition"],
    layers = ["tensor"],
    users = [
        "inspect",
        "io",
        "nn",
        "ops",
        "sparse",
    ],
)
