fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=leasefs");
    let descriptors = protox::compile(["leasefs/v1/broker.proto", "leasefs/v1/attach.proto"], ["."])?;
    tonic_prost_build::configure().compile_fds(descriptors)?;
    Ok(())
}
