import subprocess,sys,time,socket,threading,os,mmap,glob
sys.path.insert(0,'/work/main/bench'); import race,pathlib
fs=sorted(pathlib.Path('/var/tmp/yardstick/s3/models/llama').glob('model-*'))
s=subprocess.Popen([sys.executable,'/work/main/bench/slow_s3.py','/var/tmp/yardstick/s3'],stdout=subprocess.PIPE,text=True);url=s.stdout.readline().strip()
env={**os.environ,**race.ENVIRONMENT}
with race.kept_in_memory(fs):
  for i in range(3):
    subprocess.run('rm -rf /var/tmp/yardstick/cache; sync',shell=True)
    with race.priming_memory(7<<30): pass
    t=time.time(); subprocess.run(f'weightfs warm s3://models/llama --endpoint-url {url} --cache /var/tmp/yardstick/cache',shell=True,env=env,capture_output=True); print(time.time()-t)
s.terminate()
