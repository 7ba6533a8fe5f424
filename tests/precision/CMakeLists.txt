sluice_test(precision engine backends_reference backends_cuda)
add_dependencies(precision_test sluice)

# The same program under both settings. It finds `sluice` beside itself.
add_test(NAME precision_wide_gdn_output COMMAND precision_test --gtest_filter=*GdnOutput*
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(precision_wide_gdn_output PROPERTIES ENVIRONMENT VT_GDN_OUT_BF16=0)
