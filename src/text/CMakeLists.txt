target_link_libraries(${LAYER} PRIVATE static::pcre2-8 static::utf8proc xgrammar)
