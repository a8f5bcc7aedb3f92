shoal_unit_tests(USES client_cli)
