shoal_folder(client_cli USES client PkgConfig::event)
add_executable(shoal main.c)
target_link_libraries(shoal PRIVATE client_cli)

# `--slurm` submits the scripts of deploy/slurm/, which are built in as string literals.
foreach(name mpirun.sbatch srun.sbatch)
  set(script ${PROJECT_SOURCE_DIR}/deploy/slurm/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  file(READ ${script} digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped ${digits})
  file(GENERATE OUTPUT ${name}.inc CONTENT "\"${escaped}\"\n")
endforeach()
target_include_directories(client_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
