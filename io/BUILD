load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "io",
    layers = [
        "engine",
        "nn",
        "ops",
        "sparse",
        "tensor",
    ],
    users = ["inspect"],
    deps = [
        "@lacuna_env//:dlpack",
        "@lacuna_env//:json",
        "@lacuna_env//:zip",
        "@lacuna_env//:zlib",
    ],
)
