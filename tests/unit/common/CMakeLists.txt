shoal_unit_tests(USES common)
