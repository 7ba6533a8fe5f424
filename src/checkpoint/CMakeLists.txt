target_link_libraries(${LAYER} PRIVATE OpenSSL::Crypto static::pcre2-8)
