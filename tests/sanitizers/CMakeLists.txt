if(SHOAL_SANITIZE MATCHES address)
  target_sources(shoal-worker PRIVATE keep_libraries.c)
endif()
