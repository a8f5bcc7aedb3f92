# What `cmake --install` and `cpack` take besides the client library. docs/install.md describes it.

include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME server)
set(programs shoal shoal-coordinator shoal-worker shoal-record)
install(TARGETS ${programs})
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY deploy/monitoring deploy/slurm DESTINATION ${CMAKE_INSTALL_DATADIR}/shoal)
configure_file(deploy/modulefile.in modulefile @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/modulefile DESTINATION ${CMAKE_INSTALL_DATADIR}/modulefiles/shoal
        RENAME ${PROJECT_VERSION})

# The tarball's own libraries.
set(bundled ${CMAKE_INSTALL_LIBDIR}/shoal)
file(RELATIVE_PATH from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/shoal)
set_target_properties(${programs} PROPERTIES INSTALL_RPATH $ORIGIN/${from_programs})
set_target_properties(libshoal_shared PROPERTIES INSTALL_RPATH $ORIGIN/shoal)
foreach(target ${programs} libshoal_shared)
  string(APPEND loaders " \"$<TARGET_FILE:${target}>\"")
endforeach()
install(CODE "execute_process(COMMAND \"${PROJECT_SOURCE_DIR}/deploy/bundle-libraries\"
                \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${bundled}\" ${loaders} COMMAND_ERROR_IS_FATAL ANY)"
        COMPONENT bundled EXCLUDE_FROM_ALL)

set(flavour cpu)
if(SHOAL_HAS_CUDA)
  set(flavour cuda${CUDAToolkit_VERSION_MAJOR})
endif()
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME shoal-${PROJECT_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Shoal developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Inference cluster for language and video models")
set(CPACK_PACKAGE_DESCRIPTION "Serves models on MPI ranks, over OpenAI's HTTP API and a C library.")
set(CPACK_STRIP_FILES ON)
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/package.cmake)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ffmpeg, libprotobuf-c-dev")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
