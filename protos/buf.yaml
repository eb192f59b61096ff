version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # A file's path decides its generated Python module, farspan.protos.v1, while the package is farspan.v1.
    - PACKAGE_DIRECTORY_MATCH
    # Services and messages are named for what they are: Inference, and one Reply for both Chat and Generate.
    - SERVICE_SUFFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
