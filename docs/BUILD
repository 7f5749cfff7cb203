filegroup(
    name = "pages",
    srcs = glob(["*.md"]),
    visibility = ["//examples:__pkg__"],
)
