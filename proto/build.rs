fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=leasefs");
    println!("cargo::rerun-if-changed=etcd");
    let descriptors = protox::compile(["leasefs/v1/broker.proto", "leasefs/v1/attach.proto"], ["."])?;
    std::fs::write(std::env::var("OUT_DIR")? + "/descriptors.bin", prost::Message::encode_to_vec(&descriptors))?;
    tonic_prost_build::configure().compile_fds(descriptors)?;
    tonic_prost_build::configure().build_server(false).compile_fds(protox::compile(["etcd/calls.proto"], ["."])?)?;
    Ok(())
}
