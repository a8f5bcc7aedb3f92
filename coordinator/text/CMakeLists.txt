shoal_folder(coordinator_text USES common PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
