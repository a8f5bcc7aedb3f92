shoal_unit_tests(USES proto)
